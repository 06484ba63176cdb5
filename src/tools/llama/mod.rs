//! llama.cpp's `llama-server`, also spelled `llama serve`.

mod allowed;
pub mod args;
mod backends;
pub mod build;
pub mod config_file;
mod devices;
mod flags;
mod idle_gpus;
mod load;
mod models;
mod remarks;
mod settings;
mod speculation;
mod write;

use std::ffi::OsString;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use self::args::Args;
use self::build::Build;
use self::devices::GpusInUse;
use self::flags::{Known, Role};
use self::models::Models;
use self::settings::Slots;
use self::write::LlamaWriter;
use super::{Behaviour, Host, Job, Resolved, Tool};
use crate::command::CommandLine;
use crate::estimate::ggml::{self, Load, Tensors};
use crate::files;
use crate::machine::Order;
use crate::request::{Request, Settings};

pub static TOOL: Tool = Tool {
    name: "llama-server",
    recognises: |command| command.name() == "llama" || command.name().starts_with("llama-server"),
    resolve,
    behaviour: |command| Behaviour { sleeps: sleeps(command), out_of_memory: OUT_OF_MEMORY, ..Behaviour::default() },
    secret_flags: &["--api-key", "-hft", "--hf-token"],
};

/// What ggml's CUDA, ROCm, Vulkan and Metal backends print, at load or in the middle of a request.
pub const OUT_OF_MEMORY: &[&str] = &[
    "cudaMalloc failed: out of memory",
    "CUDA error: out of memory",
    "ROCm error: out of memory",
    "Device memory allocation of size",
    "ErrorOutOfDeviceMemory",
    "error: failed to allocate buffer, size",
];

fn sleeps(command: &CommandLine) -> bool {
    let is_flag = |pair: &&[OsString]| pair[0].to_string_lossy().replace('_', "-") == "--sleep-idle-seconds";
    command.args.windows(2).rfind(is_flag).is_some_and(|pair| pair[1] != "-1")
}

fn resolve(command: &CommandLine, host: &Host) -> Result<Resolved> {
    let first_word = command.args.first().and_then(|word| word.to_str());
    let verb = first_word.filter(|word| ["serve", "server"].contains(word));
    let only_informs = first_word.and_then(Known::named).is_some_and(|known| known.role == Role::Info);
    if only_informs || (command.name() == "llama" && verb.is_none()) {
        return Ok(Resolved::NoModel);
    }
    let parse = |build: &Build| {
        let config = if build.engine().reads_config_file { config_file::read(host.env)? } else { Vec::new() };
        Args::parse(build, &config, host.env, &command.args, verb.iter().len())
    };
    host.expect_model();
    let build = match host.executable {
        Some(executable) => {
            // A launch script may ignore `--help`, and start its server.
            let is_blind = files::script_head(executable).is_some()
                && parse(&Build::newest()).is_ok_and(|args| !says_what_to_do(&args));
            ensure!(!is_blind, "no argument names a model; if this script does, put vramguard inside it");
            Build::of(executable, verb, host.env)?
        }
        None => Build::newest(),
    };
    let args = parse(&build)?;
    if args.last(Role::Info).is_some() {
        return Ok(Resolved::NoModel);
    }
    if let Some(given) = args.last(Role::Opaque) {
        bail!("`{}` brings in a model or devices that cannot be seen from here", given.name);
    }
    job(command, args, build, host).map(Resolved::Job)
}

fn says_what_to_do(args: &Args) -> bool {
    [Role::Model, Role::ModelUrl, Role::Repo, Role::Opaque, Role::Info]
        .into_iter()
        .any(|role| args.last(role).is_some())
}

fn job(command: &CommandLine, args: Args, build: Build, host: &Host) -> Result<Job> {
    if let Some(word) = command.args.iter().filter_map(|word| word.to_str()).find(|word| word.starts_with("--model=")) {
        bail!("llama-server takes no `=` in `{word}`; put a space there");
    }
    let models = Models::read(&args, &build, host)?;
    ensure!(models.main.layers > 0, "{} is a projector or an adapter, not a language model", models.source);
    let machine = host.machine()?;
    let mut devices = GpusInUse::new(&args, machine.visible(host.env, Order::Driver))?;
    let slots = Slots::read(&args, &build)?;
    let load = load::describe(&args, &build, &models, slots, &mut devices)?;
    let defaults = settings::asked(&args, &build, &models.main, slots)?;
    let asked = Settings {
        gpu_layers: if devices.own == 0 { 0 } else { defaults.gpu_layers },
        split: devices.split(&args)?,
        cpu_experts: typed_experts(&load),
        ..defaults
    };
    let allowed = allowed::changes(&args, &build, &load, &asked, slots)?;
    let mut notes = [models.notes, remarks::on_command(&args, &load, &asked)].concat();
    notes.extend(devices.hint());
    let expects_a_gpu = asked.gpu_layers > 0 && !machine.assumed;
    notes.extend(host.executable.filter(|_| expects_a_gpu).and_then(backends::warning));
    let ready_url = health_url(&args, &build);
    let overrides_compete = load.overrides.iter().any(|rule| rule.gpu.is_some());
    let (gpus, layers, rough) = (load.gpus.clone(), load.model.layers, load.rough());
    let request = Request { asked, allowed, gpus, ram: machine.ram, workload: Rc::new(load.prepare()), layers, rough };
    let request = idle_gpus::add(request, devices.idle_gpus());
    let writer = LlamaWriter {
        typed: command.clone(),
        asked: request.asked.clone(),
        allowed: request.allowed.clone(),
        own_gpus: devices.own,
        overrides_compete,
        args,
        build,
        slots,
    };
    Ok(Job {
        loads: request.into(),
        writer: Box::new(writer),
        model: models.name,
        file: models.source.path().map(Into::into),
        notes,
        ready_url,
    })
}

/// `-ncmoe` accumulates, so the largest counts.
fn typed_experts(load: &Load) -> u32 {
    let blocks = |rule: &ggml::Override| if let Tensors::Experts(blocks) = rule.tensors { blocks } else { 0 };
    load.overrides.iter().map(blocks).max().unwrap_or(0).min(load.model.expert_blocks)
}

fn health_url(args: &Args, build: &Build) -> Option<String> {
    let host = args.text(Role::Host);
    let is_plain = args.value(Role::Certificate).is_none() && !host.is_some_and(|host| host.ends_with(".sock"));
    let port = args.number(Role::Port, 1..=u16::MAX.into()).ok()?.or(build.default_number(Role::Port))?;
    let prefix = args.text(Role::ApiPrefix).unwrap_or_default();
    is_plain.then(|| format!("{}{prefix}/health", crate::http::local_origin(host, port)))
}
