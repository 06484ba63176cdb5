//! The one definition of each option. Its flag, variable, config key, help and completions all come from here.

use anyhow::Result;

use super::{Mode, Options, values};
use crate::machine::cards;
use crate::plan::Keep;
use crate::tools::Measure;
use crate::{duration, size};

#[derive(Debug)]
pub struct Setting {
    /// The long flag and the config key.
    pub name: &'static str,
    pub shape: Shape,
    /// The words that it takes, for completions.
    pub choices: fn() -> Vec<String>,
    pub summary: &'static str,
    pub details: &'static str,
    set: fn(&mut Options, &str) -> Result<()>,
}

/// With the name of the value in help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Switch,
    Value(&'static str),
    /// Items between commas. Repeats of the flag add up.
    List(&'static str),
}

/// A setting with a value that it is known to accept.
#[derive(Clone, Debug)]
pub struct Assignment {
    setting: &'static Setting,
    value: String,
}

impl Setting {
    pub fn variable(&self) -> String {
        format!("VRAMGUARD_{}", self.name.to_ascii_uppercase().replace('-', "_"))
    }

    pub fn assign(&'static self, value: &str) -> Result<Assignment> {
        let value = value.trim();
        (self.set)(&mut Options::default(), value)?;
        Ok(Assignment { setting: self, value: value.to_owned() })
    }
}

impl Assignment {
    pub fn apply(&self, options: &mut Options) {
        (self.setting.set)(options, &self.value).expect("`assign` has tried this value");
    }
}

pub static SETTINGS: &[Setting] = &[
    Setting {
        name: "margin",
        shape: Shape::Value("FACTOR|exact"),
        choices: || vec!["exact".into()],
        summary: "Need at least file size × FACTOR + KV cache [default: 1.15]",
        details: "The itemised estimate is always the floor; `exact` uses it alone.",
        set: |options, text| values::margin(text).map(|margin| options.policy.margin = margin),
    },
    Setting {
        name: "reserve",
        shape: Shape::Value("SIZE"),
        choices: Vec::new,
        summary: "Leave this much free on each GPU [default: 0]",
        details: "Sizes are binary: 8G, 8GB, 8GiB and 8192M are the same.",
        set: |options, text| size::parse(text).map(|bytes| options.policy.reserve = bytes),
    },
    Setting {
        name: "keep",
        shape: Shape::List("NAME,…"),
        choices: values::variant_names::<Keep>,
        summary: "Never change these, as in ctx,kv",
        details: "With `all`, a command keeps its settings or is refused, though flags may be added that keep the \
                  tool's own auto-fit from cutting them. `none` undoes a variable or the config.",
        set: |options, text| values::keeps(text).map(|keep| options.policy.keep = keep),
    },
    Setting {
        name: "min-ctx",
        shape: Shape::Value("TOKENS"),
        choices: Vec::new,
        summary: "Never shorten a slot's context below this [default: 8192]",
        details: "Past that point, layers move to the CPU instead. 16k is 16384.",
        set: |options, text| values::tokens(text).map(|tokens| options.policy.min_context = tokens),
    },
    Setting {
        name: "min-concurrency",
        shape: Shape::Value("COUNT"),
        choices: Vec::new,
        summary: "Serve at least this many requests at once [default: 1]",
        details: "A command with fewer slots is refused. vLLM's cache must hold that many requests of full length.",
        set: |options, text| values::requests(text).map(|count| options.policy.min_concurrency = count),
    },
    Setting {
        name: "min-kv",
        shape: Shape::Value("TYPE"),
        choices: values::cache_floor_names,
        summary: "The smallest KV cache type to use [default: q8_0]",
        details: "q4_0 halves the cache again, at a cost in quality; f16 never compresses it.",
        set: |options, text| values::cache_floor(text).map(|kind| options.policy.min_cache = kind),
    },
    Setting {
        name: "gpu",
        shape: Shape::List("CARD,…"),
        choices: || cards::short_names().map(String::from).collect(),
        summary: "Plan for these idle cards, as in 4090 or 8xh100, and ask no driver",
        details: "Each brings its free memory, capability and bandwidth. The RAM check is skipped unless --ram is \
                  given too.",
        set: |options, text| values::cards(text).map(|gpus| options.vram = Some(gpus)),
    },
    Setting {
        name: "vram",
        shape: Shape::List("SIZE,…"),
        choices: Vec::new,
        summary: "Assume this much free VRAM on each GPU, and ask no driver",
        details: "This is free memory, not a card's size: an idle 8 GB card has about 7.7G. It assumes recent NVIDIA \
                  cards unless --gpu names them, and skips the RAM check unless --ram is given too. 8x80G is eight.",
        set: |options, text| values::gpu_sizes(text, options.vram.as_deref()).map(|gpus| options.vram = Some(gpus)),
    },
    Setting {
        name: "ram",
        shape: Shape::Value("SIZE"),
        choices: Vec::new,
        summary: "Assume this much free RAM",
        details: "Otherwise it is what the system has available, within any cgroup limit.",
        set: |options, text| size::parse(text).map(|bytes| options.ram = Some(bytes)),
    },
    Setting {
        name: "ram-speed",
        shape: Shape::Value("GB/S"),
        choices: Vec::new,
        summary: "The RAM's nominal bandwidth, for predicting speed",
        details: "Two channels of DDR4-3200 are 51, and of DDR5-6000 96. Otherwise it comes from the firmware's list \
                  of modules, or 64 is assumed.",
        set: |options, text| values::bandwidth(text).map(|bytes| options.ram_bandwidth = Some(bytes)),
    },
    Setting {
        name: "measure",
        shape: Shape::Value("WHEN"),
        choices: values::variant_names::<Measure>,
        summary: "Ask the installed llama.cpp what a model takes [default: auto]",
        details: "`auto` asks only where the formulas would be rough. It takes a few seconds, once for each build and \
                  model, and loads no weights.",
        set: |options, text| values::variant(text).map(|when| options.measure = when),
    },
    Setting {
        name: "tool",
        shape: Shape::Value("KIND"),
        choices: values::tool_names,
        summary: "Which tool TOOL is, for a binary under another name",
        details: "Otherwise the tool is recognised by its name.",
        set: |options, text| values::tool(text).map(|name| options.tool = Some(name)),
    },
    Setting {
        name: "tool-version",
        shape: Shape::Value("VERSION"),
        choices: Vec::new,
        summary: "The release to plan for, if the tool is not installed or cannot start",
        details: "As in 0.11.0, or b7880 for llama.cpp. In a check with --gpu or --vram, it also beats an installed tool. An \
                  image's tag comes first. Otherwise the newest is assumed.",
        set: |options, text| {
            options.tool_version = Some(text.to_ascii_lowercase()).filter(|text| !text.is_empty());
            Ok(())
        },
    },
    Setting {
        name: "file",
        shape: Shape::List("PATH,…"),
        choices: Vec::new,
        summary: "Check each launch in these files, in place of a command",
        details: "Docker Compose, Kubernetes, llama-swap, a llama.cpp preset, a .kcpps file or a systemd unit. Nothing \
                  in them is run.",
        set: |options, text| {
            options.files = values::list(text).map(Into::into).collect();
            Ok(())
        },
    },
    Setting {
        name: "map",
        shape: Shape::List("PATH=MODEL"),
        choices: Vec::new,
        summary: "Where to read a path of a container or another machine",
        details: "MODEL is a local path or a repository. A folder stands for all that is under it.",
        set: |options, text| values::maps(text).map(|maps| options.maps = maps),
    },
    Setting {
        name: "model",
        shape: Shape::List("NAME,…"),
        choices: Vec::new,
        summary: "Ollama or a router: plan for these models only",
        details: "Otherwise `ollama serve` is planned for the models in its store, and a router for all of its own.",
        set: |options, text| {
            options.models = values::list(text).map(String::from).collect();
            Ok(())
        },
    },
    Setting {
        name: "num-ctx",
        shape: Shape::Value("TOKENS"),
        choices: Vec::new,
        summary: "Ollama: judge `ollama run` as if its client asked for this context",
        details: "A request's `num_ctx` beats the server's setting and the Modelfile's.",
        set: |options, text| values::tokens(text).map(|tokens| options.client_context = Some(tokens)),
    },
    Setting {
        name: "wait",
        shape: Shape::Value("SECONDS"),
        choices: Vec::new,
        summary: "Wait for VRAM to come free before changing anything [default: 0]",
        details: "For a launch that follows another server's exit. A command that fits does not wait.",
        set: |options, text| duration::parse(text).map(|time| options.wait = time),
    },
    Setting {
        name: "force",
        shape: Shape::Switch,
        choices: Vec::new,
        summary: "Warn, but run the command as typed",
        details: "Nothing is changed or refused.",
        set: |options, text| values::switch(text).map(|on| options.force = on),
    },
    Setting {
        name: "mode",
        shape: Shape::Value("MODE"),
        choices: values::variant_names::<Mode>,
        summary: "Become the tool (exec), or stay as its parent (supervise) [default: auto]",
        details: "`auto` stays only for a reason: the tool starts workers, vramguard is PID 1, the estimate is rough, \
                  or watching is on.",
        set: |options, text| values::variant(text).map(|mode| options.mode = mode),
    },
    Setting {
        name: "grace",
        shape: Shape::Value("SECONDS"),
        choices: Vec::new,
        summary: "The time that a supervised tool gets to stop [default: 30]",
        details: "It runs from the stop signal. Then the tool and its workers are killed.",
        set: |options, text| duration::parse(text).map(|time| options.grace = time),
    },
    Setting {
        name: "watch",
        shape: Shape::Switch,
        choices: Vec::new,
        summary: "Follow VRAM while the tool runs, and raise alerts",
        details: "Thresholds and alerts are set in the config's [watch] section.",
        set: |options, text| values::switch(text).map(|on| options.watch.enabled = on),
    },
    Setting {
        name: "quiet",
        shape: Shape::Switch,
        choices: Vec::new,
        summary: "Say only what was changed or went wrong",
        details: "No change is ever silent.",
        set: |options, text| {
            values::switch(text).map(|on| (options.quiet, options.verbose) = (on, options.verbose && !on))
        },
    },
    Setting {
        name: "verbose",
        shape: Shape::Switch,
        choices: Vec::new,
        summary: "Explain the estimate, even when the command fits",
        details: "`vramguard check` shows the same without starting the tool.",
        set: |options, text| {
            values::switch(text).map(|on| (options.verbose, options.quiet) = (on, options.quiet && !on))
        },
    },
];
