//! Which GPUs a command uses, and what it sends where.

use anyhow::{Context, Result, bail};

use super::args::{Args, Given};
use super::backends;
use super::flags::Role;
use crate::estimate::ggml::{Load, Override, Spread, Tensors};
use crate::machine::{Backend, Gpu};
use crate::model::Model;
use crate::request::GpuSet;
use crate::tools::ggml::{self, Patterns};

/// The GPUs in use: first the model's own, then any that only a draft model or an override names.
pub struct GpusInUse {
    visible: Vec<Gpu>,
    /// Indices into `visible`.
    used: Vec<usize>,
    /// How many of `used` are the model's own.
    pub own: usize,
    /// What was selected before `-sm none` narrowed it to one.
    opened: Vec<usize>,
}

impl GpusInUse {
    pub fn new(args: &Args, visible: Vec<Gpu>) -> Result<Self> {
        let mut devices = Self { visible, used: Vec::new(), own: 0, opened: Vec::new() };
        devices.select(args.last(Role::Devices))?;
        devices.opened = devices.used.clone();
        if args.text(Role::SplitMode) == Some("none") && !devices.used.is_empty() {
            devices.used = vec![devices.used[devices.main_gpu(args)?]];
        }
        devices.own = devices.used.len();
        Ok(devices)
    }

    pub fn gpus(&self) -> Vec<Gpu> {
        self.used.iter().map(|&index| self.visible[index].clone()).collect()
    }

    /// The GPUs that get only a driver context, each with its place in the tool's order.
    pub fn idle_gpus(&self) -> Vec<(usize, Gpu)> {
        // One that a draft model or an override uses is listed already, after the model's own.
        let in_order = self.opened.iter().filter(|index| !self.used[self.own..].contains(index)).enumerate();
        let idle = in_order.filter(|(_, index)| !self.used.contains(index));
        idle.map(|(place, &index)| (place, self.visible[index].clone())).collect()
    }

    /// As `-dev` takes them, in the order of the request's GPUs.
    pub fn names(&self) -> Vec<String> {
        let name = |&index: &usize| format!("{}{index}", backends::device_prefix(self.visible[index].backend()));
        self.opened.iter().map(name).collect()
    }

    /// The same GPUs by their UUIDs, if CUDA drives them all.
    pub fn cuda_ids(&self) -> Option<Vec<String>> {
        let id = |gpu: &Gpu| (gpu.backend() == Backend::Cuda && gpu.card.uuid.is_some()).then(|| gpu.id.clone());
        self.opened.iter().map(|&index| id(&self.visible[index])).collect()
    }

    /// Under `-sm none`, the place of the model's GPU among `names`.
    pub fn only_gpu(&self) -> Option<usize> {
        self.opened.iter().position(|index| self.own < self.opened.len() && *index == self.used[0])
    }

    /// llama-server opens every GPU that `-dev` does not leave out, and dies on one that is full. None can be left
    /// out where other flags name GPUs, or where the backend divides rows among all that it sees.
    pub fn optional(&self, args: &Args, load: &Load) -> GpuSet {
        let names_gpus = [Role::DraftDevices, Role::ProjectorDevice].into_iter().any(|role| args.last(role).is_some())
            || load.overrides.iter().any(|rule| rule.gpu.is_some());
        if names_gpus || self.own < self.used.len() || load.spread != Spread::Layers {
            return GpuSet::NONE;
        }
        (0..self.opened.len()).filter(|&gpu| Some(gpu) != self.only_gpu()).fold(GpuSet::NONE, GpuSet::with)
    }

    /// Takes a list of devices into use, or all of them, and returns their places among `gpus`.
    pub fn select(&mut self, list: Option<&Given>) -> Result<Vec<usize>> {
        let indices = match list {
            None => (0..self.visible.len()).collect(),
            Some(given) if given.value == "none" => Vec::new(),
            Some(given) => given.text()?.split(',').map(|name| self.index_of(name, given)).collect::<Result<_>>()?,
        };
        Ok(indices.into_iter().map(|index| self.place_of(index)).collect())
    }

    fn index_of(&self, name: &str, given: &Given) -> Result<usize> {
        let count = self.visible.len();
        ggml::device_index(name)
            .filter(|&index| index < count)
            .with_context(|| format!("{given} names {name}, which is not among the {count} GPUs found"))
    }

    fn place_of(&mut self, index: usize) -> usize {
        self.used.iter().position(|&used| used == index).unwrap_or_else(|| {
            self.used.push(index);
            self.used.len() - 1
        })
    }

    fn main_gpu(&self, args: &Args) -> Result<usize> {
        Ok(args.number(Role::MainGpu, 0..=self.used.len().max(1) as i64 - 1)?.unwrap_or(0) as usize)
    }

    pub fn spread(&self, args: &Args) -> Result<Spread> {
        let Some(given) = args.last(Role::SplitMode) else { return Ok(Spread::Layers) };
        Ok(match given.text()? {
            "layer" | "none" => Spread::Layers,
            "row" => Spread::Rows,
            "tensor" => Spread::Tensors,
            _ => bail!("{given} is not a split mode that vramguard knows"),
        })
    }

    /// A share for each of `gpus`. `None`: llama-server divides by free memory.
    pub fn split(&self, args: &Args) -> Result<Option<Vec<f32>>> {
        let mut shares = if self.own > 1 { typed_shares(args)? } else { Vec::new() };
        shares.resize(self.own, 0.0);
        if shares.iter().all(|&share| share == 0.0) {
            if self.own == self.used.len() {
                return Ok(None);
            }
            shares = self.used[..self.own].iter().map(|&index| self.visible[index].free.max(1) as f32).collect();
        }
        shares.resize(self.used.len(), 0.0);
        Ok(Some(shares))
    }

    /// With `-sm row`, the CUDA backend divides rows among all the GPUs that it sees, whatever `-dev` says. It reads
    /// `-ts` by its own numbers, and otherwise goes by total memory. Returns each GPU's place in `gpus`, and its share.
    pub fn row_shares(&mut self, args: &Args) -> Result<Vec<(usize, f32)>> {
        let mut shares = typed_shares(args)?;
        shares.resize(self.visible.len(), 0.0);
        if shares.iter().all(|&share| share == 0.0) {
            shares = self.visible.iter().map(|gpu| gpu.total.max(1) as f32).collect();
        }
        let sharing = shares.into_iter().enumerate().filter(|(_, share)| *share > 0.0);
        Ok(sharing.map(|(index, share)| (self.place_of(index), share)).collect())
    }

    /// Takes the projector's GPU into use. Builds without `-mmdev` take the first, whatever `-dev` says.
    pub fn projector_gpu(&mut self, args: &Args, can_choose: bool) -> Result<usize> {
        Ok(match (args.last(Role::ProjectorDevice), self.opened.first()) {
            (Some(given), _) => self.select(Some(given))?.first().copied().unwrap_or(0),
            (None, Some(&first)) => self.place_of(if can_choose { first } else { 0 }),
            (None, None) => 0,
        })
    }

    /// The overrides among `roles`, in the order given, since the first that matches a tensor wins.
    pub fn overrides(&mut self, args: &Args, roles: &[Role], model: &Model) -> Result<Vec<Override>> {
        let (mut overrides, mut patterns) = (Vec::new(), Patterns::over(model));
        for given in args.given.iter().filter(|given| roles.contains(&given.role)) {
            let blocks = || Ok::<_, anyhow::Error>(given.number(0..=u32::MAX.into())? as u32);
            let tensors = match given.role {
                Role::AllExperts | Role::DraftAllExperts => Tensors::Experts(u32::MAX),
                Role::Experts | Role::DraftExperts => Tensors::Experts(blocks()?),
                Role::FeedForward => Tensors::FeedForward(blocks()?),
                _ => {
                    for rule in given.text()?.split(',').filter(|rule| !rule.is_empty()) {
                        overrides.push(as_count(self.pattern_override(rule, given, &mut patterns)?, model));
                    }
                    continue;
                }
            };
            if !matches!(tensors, Tensors::Experts(0) | Tensors::FeedForward(0)) {
                overrides.push(Override { tensors, gpu: None });
            }
        }
        Ok(overrides)
    }

    fn pattern_override(&mut self, rule: &str, given: &Given, patterns: &mut Patterns) -> Result<Override> {
        let (pattern, buffer) = rule.split_once('=').with_context(|| format!("{given} is not PATTERN=BUFFER"))?;
        let tensors = patterns.pick(pattern, &format!("`{}`", given.name))?;
        let gpu = if ggml::buffer_is_ram(buffer) { None } else { Some(self.place_of(self.index_of(buffer, given)?)) };
        Ok(Override { tensors, gpu })
    }
}

/// `-ot exps=CPU` and its many spellings are `-cmoe`, for which a hint can name a better count.
fn as_count(rule: Override, model: &Model) -> Override {
    let Override { tensors: Tensors::Named(names), gpu: None } = &rule else { return rule };
    let is_all_experts = model.tensors.iter().all(|tensor| tensor.is_expert() == names.contains(&tensor.name));
    if is_all_experts && !names.is_empty() { Override { tensors: Tensors::Experts(u32::MAX), gpu: None } } else { rule }
}

fn typed_shares(args: &Args) -> Result<Vec<f32>> {
    let Some(given) = args.last(Role::Split) else { return Ok(Vec::new()) };
    // The bound keeps their sum finite.
    let share = |text: &str| text.trim().parse().ok().filter(|share| (0.0..=1e30).contains(share));
    let typed: Option<_> = given.text()?.split([',', '/']).filter(|text| !text.is_empty()).map(share).collect();
    typed.with_context(|| format!("{given} is not a list of proportions"))
}
