//! Which GPUs a command uses, and what it sends where.

use std::ffi::OsStr;

use anyhow::{Context, Result};

use super::options::Options;
use crate::env::Env;
use crate::estimate::ggml::{Override, Spread, Tensors};
use crate::machine::{Gpu, Machine, Order, Vendor};
use crate::model::Model;
use crate::tools::argparse;
use crate::tools::ggml::{self, Patterns};

const VULKAN: &str = "GGML_VK_VISIBLE_DEVICES";
/// KoboldCpp caps `--moecpu` at this many blocks (seen from 1.97), and `--ffncpu` is taken to have the same cap.
pub const MOST_MOVED_BLOCKS: u32 = 200;

pub struct GpuChoice {
    pub gpus: Vec<Gpu>,
    /// The backend's number for each of `gpus`.
    numbers: Vec<usize>,
    /// An index into `gpus`.
    pub main: usize,
    /// CUDA or ROCm, which share their code.
    pub is_cuda: bool,
    pub is_metal: bool,
}

impl GpuChoice {
    /// `lacks_cuda`: the build has only Vulkan to choose from.
    pub fn new(options: &Options, machine: &Machine, env: &Env, lacks_cuda: bool) -> Result<Self> {
        let is_metal = machine.gpus.iter().any(|gpu| gpu.vendor == Vendor::Apple);
        let (cuda, vulkan) = (options.is_set("usecuda"), options.is_set("usevulkan"));
        let chooses_none = !cuda && !vulkan && !picks_a_backend(options)?;
        // The libraries for old processors have no CUDA.
        let is_old_cpu = options.is_on("noavx2");
        let card = ["0", "1", "2", "3"].iter().position(|digit| options.has_word("usecuda", digit));
        let is_cuda = !is_metal && !is_old_cpu && (cuda || !vulkan && !lacks_cuda);
        let visible = match card.filter(|_| !options.is_on("tensor_split")) {
            _ if is_metal => machine.gpus.clone(),
            _ if chooses_none || is_old_cpu && !vulkan => Vec::new(),
            _ if !is_cuda => vulkan_gpus(options, machine, env)?,
            Some(card) => chosen(machine, env, &["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"], &[card]),
            None => machine.visible(env, Order::Pci),
        };
        let numbers = match options.text("device") {
            Some("none") => Vec::new(),
            Some(list) if !visible.is_empty() => listed(options, list, visible.len())?,
            _ => (0..visible.len()).collect(),
        };
        let main = options.number("maingpu", -1..=u16::MAX.into())?.and_then(|main| main.try_into().ok()).or(card);
        let gpus: Vec<_> = numbers.iter().map(|&number| visible[number].clone()).collect();
        Ok(Self { main: main.filter(|&main| main < gpus.len()).unwrap_or(0), gpus, numbers, is_cuda, is_metal })
    }

    pub fn spread(&self, options: &Options) -> Spread {
        match options.text("splitmode") {
            _ if self.gpus.len() < 2 => Spread::Layers,
            Some("tensor") => Spread::Tensors,
            mode if self.is_cuda && (mode == Some("row") || options.has_word("usecuda", "rowsplit")) => Spread::Rows,
            _ => Spread::Layers,
        }
    }

    /// A share for each of `gpus`. `None`: the engine divides by free memory.
    pub fn split(&self, options: &Options) -> Result<Option<Vec<f32>>> {
        let share = |word: &OsStr| word.to_str()?.trim().parse().ok().filter(|share| (0.0..=1e30).contains(share));
        let shares: Option<Vec<f32>> = options.words("tensor_split").iter().map(|word| share(word)).collect();
        let not_shares =
            || format!("{} is not a list of proportions with spaces between", options.origin("tensor_split"));
        let mut shares = shares.with_context(not_shares)?;
        shares.resize(self.gpus.len(), 0.0);
        Ok((shares.len() > 1 && shares.iter().any(|&share| share > 0.0)).then_some(shares))
    }

    /// KoboldCpp skips a rule that has no buffer, or one that it does not know.
    pub fn overrides(&self, options: &Options, model: &Model) -> Result<Vec<Override>> {
        let (mut overrides, mut patterns) = (Vec::new(), Patterns::over(model));
        let rules = options.text("overridetensors").unwrap_or_default().split(',');
        for (pattern, buffer) in rules.filter_map(|rule| rule.split_once('=')) {
            let number = ggml::device_index(buffer.trim());
            let gpu = self.numbers.iter().position(|&own| Some(own) == number);
            if gpu.is_some() || buffer.trim() == "CPU" {
                let tensors = patterns.pick(pattern.trim(), &options.origin("overridetensors"))?;
                overrides.push(Override { tensors, gpu });
            }
        }
        if let blocks @ 1.. = options.count("ffncpu", u32::MAX)? {
            overrides.push(Override { tensors: Tensors::FeedForward(blocks.min(MOST_MOVED_BLOCKS)), gpu: None });
        }
        Ok(overrides)
    }
}

/// With no backend named, KoboldCpp picks one for a `.kcppt` template, or if any layers are to go to a GPU.
fn picks_a_backend(options: &Options) -> Result<bool> {
    let wants_layers = !options.is_on("usecpu") && options.number("gpulayers", i64::MIN..=i64::MAX)? != Some(0);
    Ok(wants_layers || options.is_on("istemplate"))
}

fn vulkan_gpus(options: &Options, machine: &Machine, env: &Env) -> Result<Vec<Gpu>> {
    let number = |text: &str| anyhow::Ok(usize::try_from(argparse::integer(text)?)?);
    let numbers: Result<Vec<_>> = match env.text(VULKAN) {
        Some(list) => list.split([',', ' ']).filter(|item| !item.is_empty()).map(number).collect(),
        None => options.words("usevulkan").iter().map(|word| number(&word.to_string_lossy())).collect(),
    };
    let mut numbers = numbers.context("the list of Vulkan devices")?;
    if numbers.is_empty() {
        // Every discrete card, or else the first integrated one.
        numbers.extend(0..machine.gpus.iter().filter(|gpu| !gpu.shares_ram).count().max(1));
    }
    Ok(chosen(machine, &Env::default(), &[VULKAN], &numbers))
}

/// The GPUs that are left once KoboldCpp has set `variables` to `numbers`, whatever they held.
fn chosen(machine: &Machine, env: &Env, variables: &[&str], numbers: &[usize]) -> Vec<Gpu> {
    if machine.assumed {
        // `--vram` describes either every card, or only those that are chosen.
        let picked: Option<_> = numbers.iter().map(|&number| machine.gpus.get(number).cloned()).collect();
        let picked: Vec<Gpu> = picked.unwrap_or_else(|| machine.gpus.clone());
        return picked.into_iter().map(|gpu| Gpu { via_vulkan: variables == [VULKAN], ..gpu }).collect();
    }
    let list = numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    let set = variables.iter().map(|name| (OsStr::new(name), OsStr::new(&list)));
    machine.visible(&env.iter().chain(set).collect(), Order::Pci)
}

fn listed(options: &Options, list: &str, count: usize) -> Result<Vec<usize>> {
    let mut numbers = Vec::new();
    for name in list.split(',').map(str::trim) {
        let number = ggml::device_index(name).filter(|number| *number < count && !numbers.contains(number));
        let unknown =
            || format!("{} names {name} twice, or it is not among the {count} GPUs", options.origin("device"));
        numbers.push(number.with_context(unknown)?);
    }
    Ok(numbers)
}
