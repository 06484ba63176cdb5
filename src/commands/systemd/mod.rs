//! `vramguard systemd`: a unit that runs the command under the guard, or a drop-in for Ollama's own.

mod syntax;

use std::ffi::{OsStr, OsString};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::command::CommandLine;
use crate::guard::{Circumstances, Guard, Judged, Judgement};
use crate::launch::{LONGEST_CLEANUP, find};
use crate::os;
use crate::secrets;
use crate::size::GIB;
use crate::terminal::{self, plain, say};
use crate::tools::Tool;
use crate::tools::ollama;

const NETWORK_TIMEOUT: Duration = Duration::from_secs(30);
/// For what the estimate leaves out: the tool's code, its libraries and, for some, Python.
const RAM_HEADROOM: u64 = 4 * GIB;
/// The variables of this shell that bear on a launch. A service would not have them.
const PREFIXES: [&str; 11] =
    ["VRAMGUARD_", "LLAMA_", "OLLAMA_", "VLLM_", "GGML_", "HF_", "CUDA_", "HIP_", "ROCR_", "HSA_", "PYTORCH_"];
/// And those that suit only a service that runs as this user.
const PERSONAL: [&str; 5] = ["PATH", "LD_LIBRARY_PATH", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME"];

/// `own_args` are vramguard's options as typed, which the unit repeats.
pub fn run(guard: &Guard, own_args: &[OsString]) -> Result<ExitCode> {
    let name = guard.typed.name();
    ensure!(
        !super::launch::behaviour(guard).is_client,
        "this {name} command only asks another process to load the model; it is no service"
    );
    let judged = match guard.judge(&Circumstances { network_timeout: NETWORK_TIMEOUT, ..Circumstances::default() }) {
        Judgement::Judged(judged) => Some(judged),
        // A model that is added to a router later can need any amount of memory.
        Judgement::NoModel | Judgement::Loaded(_) | Judgement::Router(_) => None,
        Judgement::Unknown(cause) => {
            say(format!("warning: the unit has no MemoryMax, for lack of an estimate: {cause:#}"));
            None
        }
    };
    let unit = Unit { guard, own_args, judged: judged.as_deref(), kind: Kind::of(guard) };
    unit.warn();
    terminal::print(unit.lines()?.join("\n") + "\n");
    Ok(ExitCode::SUCCESS)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    System,
    /// It shares its user's config, caches and claims, and needs no root.
    User,
    /// Ollama's installer sets up a unit that no shim or alias reaches.
    DropIn,
}

impl Kind {
    fn of(guard: &Guard) -> Self {
        match guard.tool {
            Some(tool) if tool.name == ollama::TOOL.name => Self::DropIn,
            _ if os::is_administrator() => Self::System,
            _ => Self::User,
        }
    }
}

struct Unit<'a> {
    guard: &'a Guard<'a>,
    own_args: &'a [OsString],
    judged: Option<&'a Judged>,
    kind: Kind,
}

impl Unit<'_> {
    fn name(&self) -> String {
        let is_safe = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        secrets::text(self.guard.typed.name()).replace(|c| !is_safe(c), "-")
    }

    fn warn(&self) {
        if self.guard.executable.is_none() {
            say(format!("warning: {} is not installed here, so the service must find it on PATH", self.name()));
        }
        if self.judged.is_some_and(|judged| judged.outcome.is_err()) {
            say("warning: the command does not fit what is free now; `vramguard check` says why");
        }
        let is_private = |own: std::path::PathBuf| self.guard.env.home().is_some_and(|home| own.starts_with(home));
        let mut link_and_file = find::own_path(self.guard.env).into_iter().chain(std::env::current_exe());
        if self.kind == Kind::DropIn && link_and_file.any(is_private) {
            say(
                "warning: the user `ollama` may be unable to run vramguard in your home; copy it to /usr/local/bin first",
            );
        }
    }

    fn lines(&self) -> Result<Vec<String>> {
        let mut lines = self.preamble();
        lines.extend(["".into(), "[Service]".into()]);
        lines.extend(match self.kind {
            Kind::DropIn => vec!["ExecStart=".into()],
            _ => {
                let folder = std::env::current_dir().context("the working directory")?;
                vec!["Type=exec".into(), format!("WorkingDirectory={}", syntax::path(&folder)?)]
            }
        });
        let mut withheld = Vec::new();
        lines.push(self.exec_start(&mut withheld)?);
        lines.extend(self.environment(&mut withheld));
        if !withheld.is_empty() {
            let folder = if self.kind == Kind::User { "~/.config" } else { "/etc" };
            lines.push(format!("# Fill in these secrets in {folder}/vramguard/{}.env, with mode 600:", self.name()));
            lines.extend(withheld.iter().map(|line| format!("#   {}", line.trim_end_matches('\\'))));
            lines.push(format!("EnvironmentFile=%E/vramguard/{}.env", self.name()));
        }
        lines.extend(self.limits());
        if self.kind != Kind::DropIn {
            let target = if self.kind == Kind::User { "default" } else { "multi-user" };
            lines.extend(["Restart=on-failure", "RestartSec=10", "", "[Install]"].map(String::from));
            lines.push(format!("WantedBy={target}.target"));
        }
        Ok(lines)
    }

    fn preamble(&self) -> Vec<String> {
        let name = self.name();
        let (file, start) = match self.kind {
            Kind::System => (format!("/etc/systemd/system/{name}.service"), format!("systemctl enable --now {name}")),
            Kind::User => (
                format!("~/.config/systemd/user/{name}.service"),
                format!("systemctl --user enable --now {name} && loginctl enable-linger"),
            ),
            Kind::DropIn => (
                "/etc/systemd/system/ollama.service.d/vramguard.conf".into(),
                "systemctl daemon-reload && systemctl restart ollama".into(),
            ),
        };
        let mut lines = vec![format!("# Save as {file}, then run:"), format!("#   {start}")];
        if self.kind != Kind::DropIn {
            lines.extend(["".into(), "[Unit]".into(), format!("Description={name}, fitted to the free VRAM")]);
        }
        if self.kind == Kind::System {
            lines.extend(["Wants=network-online.target", "After=network-online.target"].map(String::from));
        }
        lines
    }

    /// The command as typed, since the guard fits it afresh at each start.
    fn exec_start(&self, withheld: &mut Vec<String>) -> Result<String> {
        let Guard { typed, tool, executable, options, .. } = self.guard;
        let program = match executable.as_ref().filter(|found| options.path.as_ref() != Some(found)) {
            Some(found) => std::path::absolute(found)?.into_os_string(),
            None => typed.program.clone(),
        };
        let mut words = vec![syntax::quoted(find::own_path(self.guard.env)?.as_ref())];
        let whole = CommandLine::new(self.own_args.iter().chain([&program]).chain(&typed.args));
        for (word, hidden) in whole.words().zip(secrets::hidden(&whole, &Tool::secret_flags(*tool)).words()) {
            words.push(if word == hidden {
                syntax::argument(word)
            } else {
                let variable = format!("SECRET_{}", withheld.len() + 1);
                withheld.push(format!("{variable}={}", plain(hidden.display())));
                format!("${{{variable}}}")
            });
        }
        Ok(format!("ExecStart={}", words.join(" ")))
    }

    fn environment(&self, withheld: &mut Vec<String>) -> Vec<String> {
        let is_personal = |name: &str| self.kind != Kind::DropIn && PERSONAL.contains(&name);
        // systemd gives a system service no HOME, where models and our config are.
        let needs_home = |name: &str| self.kind == Kind::System && name == "HOME";
        let bears =
            |name: &&str| PREFIXES.iter().any(|start| name.starts_with(start)) || is_personal(name) || needs_home(name);
        let mut lines = Vec::new();
        for (name, value) in self.guard.env.iter() {
            let Some(name) = name.to_str().filter(bears) else { continue };
            if secrets::is_in_variable(name, value) {
                withheld.push(format!("{}=***", plain(name)));
            } else {
                lines.push(format!("Environment={}", syntax::quoted(&[name.as_ref(), value].join(OsStr::new("=")))));
            }
        }
        lines
    }

    fn limits(&self) -> Vec<String> {
        let grace = self.judged.map_or(&self.guard.options, |judged| &judged.options).grace;
        let mut lines = vec![
            "# SIGTERM goes to the guard alone, which stops the tool and then its workers.".into(),
            "KillMode=mixed".into(),
            format!("TimeoutStopSec={}", grace.saturating_add(LONGEST_CLEANUP).as_secs()),
        ];
        if let Some(judged) = self.judged {
            lines.push("# Enough to hold the model and its cache in RAM, should the GPU be busy.".into());
            lines.push(format!("MemoryMax={}G", memory_max(judged).div_ceil(GIB)));
        }
        lines
    }
}

fn memory_max(judged: &Judged) -> u64 {
    let request = &judged.request;
    let usage =
        judged.outcome.as_ref().map_or_else(|_| request.workload.usage(&request.asked), |plan| plan.usage.clone());
    let on_gpus = usage.gpus.iter().flat_map(|used| [used.weights, used.cache]);
    on_gpus
        .chain([usage.ram.resident, usage.ram.mapped, usage.ram.prompt_cache])
        .fold(RAM_HEADROOM, u64::saturating_add)
}
