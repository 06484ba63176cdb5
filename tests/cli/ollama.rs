//! Ollama: stores on disk, a stand-in for the binary, and a mock of its server.

mod fairness;
mod headroom;
mod memory;
mod mistakes;
mod naming;
mod run;
mod serve;
mod store;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::Sandbox;
use crate::support::gguf::Gguf;

/// The last release that places layers itself, as the lab has it, and one that leaves them to llama-server.
const OLD: &str = "0.17.0";
const NEW: &str = "0.33.0";

const MIB: u64 = 1 << 20;
const LIBRARY: &str = ".ollama/models/manifests/registry.ollama.ai/library";

/// Its `ollama` prints its variables, its arguments and its input.
fn machine(cards: &[&str], release: &str) -> Sandbox {
    let mut sandbox = Sandbox::with_cards(cards);
    let version = format!("[ \"$1\" = --version ] && exec echo 'Warning: client version is {release}'");
    let variables = "env | grep -E '^(OLLAMA|LLAMA)_' | grep -v ^OLLAMA_HOST= | sort";
    sandbox.script("bin/ollama", &format!("{version}\n{variables}\necho \"$@\"\ncat"));
    sandbox.set("VRAMGUARD_RAM", "64G");
    sandbox
}

fn blob(sandbox: &Sandbox, label: &str) -> (String, PathBuf) {
    let mut hash = DefaultHasher::new();
    label.hash(&mut hash);
    let hex = format!("{:064x}", hash.finish());
    (format!("sha256:{hex}"), sandbox.path(format!(".ollama/models/blobs/sha256-{hex}")))
}

/// `name` is `MODEL:TAG`; each file comes with the kind of its layer.
fn install_layers(sandbox: &Sandbox, name: &str, files: &[(&str, &Gguf)], parameters: Option<Value>) {
    let mut layers = Vec::new();
    let mut add = |kind: &str| {
        let (digest, path) = blob(sandbox, &format!("{name} {kind}"));
        layers.push(json!({ "mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": digest }));
        path
    };
    for (kind, file) in files {
        file.write(add(kind));
    }
    if let Some(parameters) = parameters {
        sandbox.write(add("params"), parameters.to_string());
    }
    sandbox.write(format!("{LIBRARY}/{}", name.replace(':', "/")), json!({ "layers": layers }).to_string());
}

pub fn install(sandbox: &Sandbox, name: &str, model: &Gguf) {
    install_layers(sandbox, name, &[("model", model)], None);
}

fn with_8b(cards: &[&str], release: &str, context: &str) -> Sandbox {
    let mut sandbox = machine(cards, release);
    install(&sandbox, "llama3.1:8b", &Gguf::llama_8b());
    sandbox.set("OLLAMA_CONTEXT_LENGTH", context);
    sandbox
}

fn check(sandbox: &Sandbox, options: &str) -> Value {
    sandbox.run(&format!("check --format json {options} ollama serve")).json()
}
