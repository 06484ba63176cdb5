//! Random commands for each tool, and the files that they name.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use fastrand::Rng;
use serde_json::json;
use vramguard::internals::CommandLine;

use crate::ollama;
use crate::support::Sandbox;
use crate::support::gguf::Gguf;
use crate::vllm::checkpoint::{self, Checkpoint};

const MODELS: [fn() -> Gguf; 7] =
    [Gguf::llama_8b, Gguf::llama_70b, Gguf::qwen_half_b, Gguf::qwen_14b, Gguf::moe, Gguf::sliding_window, Gguf::hybrid];
const LLAMA_BUILDS: [u32; 6] = [5649, 6800, 7423, 7880, 9222, 11669];
const CHECKPOINTS: [&str; 4] = ["llama-8b", "llama-awq", "qwen3-moe", "gemma3-27b"];
const OLLAMA_RELEASES: [&str; 2] = ["0.17.0", "0.33.0"];
/// Marks the words that no build knows.
pub const FOREIGN: &[u8] = b"--\xffodd";

pub struct Generator {
    pub prepare: fn(&Sandbox),
    /// For so many GPUs.
    pub draw: fn(&mut Rng, &Sandbox, usize) -> CommandLine,
}

fn path(sandbox: &Sandbox, name: impl ToString) -> String {
    sandbox.path(name.to_string()).to_str().unwrap().to_owned()
}

fn write_models(sandbox: &Sandbox) {
    for (index, model) in MODELS.iter().enumerate() {
        model().write(sandbox.path(format!("{index}.gguf")));
    }
    Gguf::projector().write(sandbox.path("projector.gguf"));
}

fn any_model(rng: &mut Rng, sandbox: &Sandbox) -> String {
    path(sandbox, format!("{}.gguf", rng.usize(..MODELS.len())))
}

fn one_of<T: ToString, const N: usize>(rng: &mut Rng, values: [T; N]) -> String {
    rng.choice(values).unwrap().to_string()
}

/// Each choice is taken with its chance, in percent.
fn some_of(rng: &mut Rng, choices: &[(u8, String)]) -> Vec<Vec<OsString>> {
    let chosen = choices.iter().filter(|(percent, _)| rng.u8(..100) < *percent);
    chosen.map(|(_, words)| words.split(' ').map(Into::into).collect()).collect()
}

fn command(start: &[&str], flags: &[Vec<OsString>]) -> CommandLine {
    CommandLine::new(start.iter().map(OsString::from).chain(flags.concat()))
}

pub const LLAMA: Generator = Generator {
    prepare: |sandbox| {
        write_models(sandbox);
        for build in LLAMA_BUILDS {
            let help = format!("{}/tests/fixtures/llama-server/help-{build}.txt", env!("CARGO_MANIFEST_DIR"));
            sandbox.script(&format!("{build}/llama-server"), &format!("cat '{help}'"));
        }
    },
    draw: |rng, sandbox, gpus| {
        let build = rng.choice(LLAMA_BUILDS).unwrap();
        let split = (0..gpus).map(|_| rng.u8(..4).to_string()).collect::<Vec<_>>().join(",");
        let choices = [
            (100, format!("-m {}", any_model(rng, sandbox))),
            (75, format!("-c {}", one_of(rng, [0, 2048, 8192, 20000, 32768, 131_072]))),
            (60, format!("-ngl {}", one_of(rng, [99, 99, 99, 20, 0]))),
            (25, format!("-np {}", rng.u8(1..9))),
            (25, format!("-ub {}", one_of(rng, [64, 300, 1000, 2048]))),
            (30, format!("-ts {split}")),
            (10, format!("--mmproj {}", path(sandbox, "projector.gguf"))),
            (10, format!("-md {}", path(sandbox, "2.gguf"))),
            (10, "-ctk q8_0".into()),
            (if build < 11669 { 15 } else { 0 }, "--no-mmap".into()),
            (if build < 11669 { 0 } else { 15 }, "--moe-cache-mib 6000".into()),
            (if build > 5649 { 25 } else { 0 }, one_of(rng, ["-fa off", "-fa on", "-kvu", "-ncmoe 5"])),
        ];
        let mut flags = some_of(rng, &choices);
        flags.extend((0..3).map(|index| vec![OsString::from_vec([FOREIGN, &[b'0' + index]].concat())]));
        rng.shuffle(&mut flags);
        command(&[&path(sandbox, format!("{build}/llama-server"))], &flags)
    },
};

pub const KOBOLD: Generator = Generator {
    prepare: |sandbox| {
        write_models(sandbox);
        let configs = [
            ("long", json!({ "contextsize": 131_072, "gpulayers": 99 })),
            ("autofit", json!({ "contextsize": 32768, "autofit": true })),
        ];
        configs.iter().for_each(|(name, config)| drop(sandbox.write(format!("{name}.kcpps"), config.to_string())));
        for minor in 90..=124 {
            sandbox.write(format!("1.{minor}/koboldcpp.py"), format!("KcppVersion = \"1.{minor}\"\n"));
        }
    },
    draw: |rng, sandbox, gpus| {
        let script = path(sandbox, format!("1.{}/koboldcpp.py", one_of(rng, [90, 98, 100, 105, 108, 112, 115, 124])));
        let choices = [
            (100, format!("--model {}", any_model(rng, sandbox))),
            (60, one_of(rng, ["--contextsize 65536", "--context=40000"])),
            (33, "--gpulayers 99".into()),
            (33, "--blasbatchsize 2048".into()),
            (33, format!("--tensor_split{}", " 1".repeat(gpus))),
            (25, format!("--mmproj {}", path(sandbox, "projector.gguf"))),
            (15, "--enableguidance".into()),
            (15, format!("--draftmodel {}", path(sandbox, "2.gguf"))),
            (33, format!("--config {}", path(sandbox, one_of(rng, ["long.kcpps", "autofit.kcpps"])))),
        ];
        command(&["python3", &script], &some_of(rng, &choices))
    },
};

pub const VLLM: Generator = Generator {
    prepare: |sandbox| {
        checkpoint::install(sandbox, "0.19.0");
        CHECKPOINTS.iter().for_each(|name| Checkpoint::named(name).write(sandbox, name));
    },
    draw: |rng, sandbox, gpus| {
        let choices = [
            (100, path(sandbox, one_of(rng, CHECKPOINTS))),
            (100, format!("-tp {gpus}")),
            (60, format!("--max-model-len {}", one_of(rng, ["4096", "20000", "32768", "auto"]))),
            (30, format!("--max-num-seqs {}", one_of(rng, [4, 64, 512]))),
            (30, format!("--gpu-memory-utilization {}", one_of(rng, [0.5, 0.8, 0.95]))),
            (15, "--max-num-batched-tokens 16384".into()),
            (15, "--enforce-eager".into()),
        ];
        command(&["vllm", "serve"], &some_of(rng, &choices))
    },
};

pub const LM_STUDIO: Generator = Generator {
    prepare: |sandbox| {
        let entry = |(index, model): (usize, &fn() -> Gguf)| {
            let file = format!("maker/m{index}/m{index}.gguf");
            model().write(sandbox.path(".lmstudio/models").join(&file));
            json!({ "type": "llm", "modelKey": format!("m{index}"), "format": "gguf", "path": file })
        };
        let listing =
            sandbox.write("models.json", json!(Vec::from_iter(MODELS.iter().enumerate().map(entry))).to_string());
        sandbox.script("bin/lms", &format!("cat '{}'", listing.display()));
    },
    draw: |rng, _, _| {
        let choices = [
            (100, format!("m{}", rng.usize(..MODELS.len()))),
            (75, format!("-c {}", one_of(rng, [2048, 20000, 32768]))),
            (50, format!("--gpu {}", one_of(rng, ["max", "0.5", "off"]))),
        ];
        command(&["lms", "load"], &some_of(rng, &choices))
    },
};

pub const OLLAMA: Generator = Generator {
    prepare: |sandbox| {
        for (index, model) in MODELS.iter().enumerate() {
            ollama::install(sandbox, &format!("m{index}:latest"), &model());
        }
        for release in OLLAMA_RELEASES {
            sandbox.script(&format!("{release}/ollama"), &format!("echo 'client version is {release}'"));
        }
    },
    draw: |rng, sandbox, _| {
        let mut command = command(&[&path(sandbox, format!("{}/ollama", one_of(rng, OLLAMA_RELEASES))), "serve"], &[]);
        let models: Vec<_> = (0..rng.usize(1..4)).map(|_| format!("m{}", rng.usize(..MODELS.len()))).collect();
        let choices = [
            (100, format!("VRAMGUARD_MODEL {}", models.join(","))),
            (75, format!("OLLAMA_CONTEXT_LENGTH {}", one_of(rng, [8192, 20000, 65536, 131_072]))),
            (25, format!("OLLAMA_NUM_PARALLEL {}", rng.u8(2..5))),
            (20, format!("OLLAMA_FLASH_ATTENTION {}", rng.u8(..2))),
        ];
        for pair in some_of(rng, &choices) {
            command.env.insert(pair[0].to_str().unwrap().into(), Some(pair[1].clone()));
        }
        command
    },
};
