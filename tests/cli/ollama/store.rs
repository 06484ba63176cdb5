//! Stores that are empty, elsewhere, damaged or hostile.

use std::fs;

use insta::assert_snapshot;
use nix::sys::stat::Mode;
use serde_json::json;

use super::{LIBRARY, NEW, OLD, blob, check, install, install_layers, machine};
use crate::support::Sandbox;
use crate::support::gguf::Gguf;

#[test]
fn a_store_without_local_models_is_said_to_be_unchecked() {
    let sandbox = machine(&["4060"], OLD);
    assert_snapshot!(sandbox.run("ollama serve"), @"
    exit 0
    --- stderr
    vramguard: running ollama as typed, unchecked: there are no models in ~/.ollama/models to plan for
    --- stdout
    serve
    ");
    sandbox.write(format!("{LIBRARY}/glm/cloud"), r#"{"layers":null}"#);
    sandbox.write(format!("{LIBRARY}/.DS_Store"), "");
    sandbox.write(format!("{LIBRARY}/glm/.DS_Store"), "");
    assert_snapshot!(sandbox.run("check ollama serve"), @"
    exit 4
    --- stdout
    cannot check ollama: there are no GGUF models in ~/.ollama/models to plan for
    ");
}

#[test]
fn names_that_share_a_file_count_apart_and_keep_their_own_parameters() {
    let sandbox = machine(&["4060"], OLD);
    install(&sandbox, "a:latest", &Gguf::llama_8b());
    install_layers(&sandbox, "long:1", &[("model", &Gguf::llama_8b())], Some(json!({ "num_ctx": 65536 })));
    let manifest = |name| fs::read_to_string(sandbox.path(format!("{LIBRARY}/{name}"))).unwrap();
    let long = manifest("long/1").replace(&blob(&sandbox, "long:1 model").0, &blob(&sandbox, "a:latest model").0);
    sandbox.write(format!("{LIBRARY}/long/1"), &long);
    sandbox.write(format!("{LIBRARY}/long/2"), &long);
    sandbox.write(format!("{LIBRARY}/b/latest"), manifest("a/latest"));
    assert_snapshot!(sandbox.run("ollama serve").stderr, @r"
    vramguard: fits 2 of 4 models: a:latest needs 6.1 GiB of 7.7 GiB free, all 33 layers on the GPU, context 4096
    vramguard: warning: long:1 (about 6 of 33 layers on the GPU; its Modelfile sets num_ctx 65536) and long:2 (about 6 of 33 layers on the GPU; its Modelfile sets num_ctx 65536) will spill to the CPU
    vramguard: hint: long:1 fits at a context of 14336; to give it that, run: printf '%s\n' 'FROM long:1' 'PARAMETER num_ctx 14336' | ollama create long:1 -f /dev/stdin
    ");
}

#[test]
fn the_store_is_where_its_variable_says() {
    let mut sandbox = machine(&["4060"], OLD);
    install(&sandbox, "repo:Q4_K_M", &Gguf::llama_8b());
    let (manifests, moved) = (sandbox.path(".ollama/models/manifests"), sandbox.path("my models"));
    fs::rename(manifests.join("registry.ollama.ai"), manifests.join("hf.co")).unwrap();
    fs::rename(sandbox.path(".ollama/models"), &moved).unwrap();
    sandbox.set("OLLAMA_MODELS", format!("\"{}\"", moved.display()));
    assert_eq!(check(&sandbox, "--model hf.co/library/Repo:q4_k_m")["planned"]["gpu_layers"], 33);
}

#[test]
fn an_unreadable_store_gets_one_line_and_runs_as_typed() {
    let said = |damage: &dyn Fn(&std::path::Path)| {
        let sandbox = machine(&["4060"], OLD);
        let manifest = sandbox.write(format!("{LIBRARY}/m/latest"), "");
        damage(&manifest);
        let run = sandbox.run("ollama serve");
        assert_eq!((run.status, run.stdout.as_str()), (Some(0), "serve\n"));
        run.stderr.replace(LIBRARY, "…")
    };
    let layer = |digest| json!({ "layers": [{ "mediaType": "application/vnd.ollama.image.model", "digest": digest }] });
    let contents = [
        "{".to_owned(),
        format!("{{\"layers\":[],\"x\":{}", "[".repeat(100_000)),
        " ".repeat(9 << 20),
        layer("sha256:../../../etc/passwd".to_owned()).to_string(),
        layer(format!("sha256:{}", "a".repeat(64))).to_string(),
    ];
    let mut lines = contents.map(|content| said(&|manifest| fs::write(manifest, &content).unwrap())).concat();
    lines += &said(&|manifest| {
        fs::remove_file(manifest).unwrap();
        nix::unistd::mkfifo(manifest, Mode::S_IRWXU).unwrap();
    });
    assert_snapshot!(lines, @"
    vramguard: running ollama as typed, unchecked: ~/…/m/latest: not a manifest: EOF while parsing an object at line 1 column 1
    vramguard: running ollama as typed, unchecked: ~/…/m/latest: not a manifest: EOF while parsing a list at line 1 column 100017
    vramguard: running ollama as typed, unchecked: ~/…/m/latest: larger than the limit of 8 MiB
    vramguard: running ollama as typed, unchecked: ~/…/m/latest: a model layer has a bad digest
    vramguard: running ollama as typed, unchecked: ~/.ollama/models/blobs/sha256-aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa: No such file or directory (os error 2)
    vramguard: running ollama as typed, unchecked: ~/…/m/latest: not a regular file
    ");
}

#[test]
fn one_damaged_model_does_not_stop_the_plan() {
    let mut sandbox = machine(&["4060"], OLD);
    install(&sandbox, "good:latest", &Gguf::llama_8b());
    install(&sandbox, "bad:latest", &Gguf::llama_8b());
    let (_, path) = blob(&sandbox, "bad:latest model");
    fs::write(&path, "<html>").unwrap();
    let run = sandbox.set("OLLAMA_CONTEXT_LENGTH", "32768").run("ollama serve");
    let file = path.file_name().unwrap().to_str().unwrap();
    let warning = format!("warning: cannot plan for bad:latest: ~/.ollama/models/blobs/{file}: not a GGUF file\n");
    assert!(run.stderr.contains(&warning) && run.stdout.contains("OLLAMA_KV_CACHE_TYPE=q8_0"), "{run}");
}

#[test]
fn absurd_numbers_overflow_nothing() {
    for release in [OLD, NEW] {
        let mut sandbox = machine(&["4060", "3060"], release);
        let model = Gguf::llama_8b().set("context_length", u32::MAX).set("attention.head_count_kv", 1 << 24);
        let parameters = json!({ "num_ctx": 1e300, "num_batch": 1e300, "num_gpu": -1e300 });
        install_layers(&sandbox, "huge:latest", &[("model", &model)], Some(parameters));
        install(&sandbox, "plain:latest", &Gguf::qwen_14b());
        for name in ["CONTEXT_LENGTH", "NUM_PARALLEL", "MAX_LOADED_MODELS", "GPU_OVERHEAD"] {
            sandbox.set(&format!("OLLAMA_{name}"), u64::MAX.to_string());
            let report = check(&sandbox, "");
            let notes = report["notes"].to_string();
            assert!(notes.contains("huge:latest") && notes.contains("may run out of memory"), "{release} {report}");
        }
    }
}

/// Stores a blob, and returns its digest.
fn add_blob(sandbox: &Sandbox, content: &str) -> String {
    let (digest, path) = blob(sandbox, content);
    sandbox.write(path, content);
    digest
}

/// Installs a model, and takes its manifest away from its name.
fn unnamed(sandbox: &Sandbox, label: &str, model: &Gguf) -> String {
    install(sandbox, &format!("{label}:unnamed"), model);
    let path = sandbox.path(format!("{LIBRARY}/{label}/unnamed"));
    let digest = add_blob(sandbox, &fs::read_to_string(&path).unwrap());
    fs::remove_file(path).unwrap();
    digest
}

/// Names a manifest as 0.40 does. `name` is `HOST/NAMESPACE/MODEL/TAG`.
fn link(sandbox: &Sandbox, name: &str, digest: &str) {
    let path = sandbox.path(".ollama/models/manifests-v2").join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(format!("../../../../blobs/{}", digest.replace(':', "-")), path).unwrap();
}

fn list(sandbox: &Sandbox, variants: &[(&str, &str)]) -> String {
    let manifests: Vec<_> =
        variants.iter().map(|(runner, digest)| json!({ "runner": runner, "digest": digest })).collect();
    add_blob(sandbox, &json!({ "manifests": manifests }).to_string())
}

#[test]
fn the_newer_store_beats_the_older_and_a_list_gives_the_runner_that_is_there() {
    let sandbox = machine(&["3090"], NEW);
    let (small, large) = (unnamed(&sandbox, "s", &Gguf::llama_8b()), unnamed(&sandbox, "l", &Gguf::qwen_14b()));
    let absent = blob(&sandbox, "absent").0;
    install(&sandbox, "updated:latest", &Gguf::llama_8b());
    link(&sandbox, "ollama.com/library/updated/latest", &large);
    link(&sandbox, "box%3A5000/me/m/latest", &large);
    link(&sandbox, "ollama.com/library/both/latest", &list(&sandbox, &[("ggml", &small), ("llamacpp", &large)]));
    link(&sandbox, "ollama.com/library/one/latest", &list(&sandbox, &[("llamacpp", &absent), ("ggml", &large)]));
    link(&sandbox, &format!("ollama.com/library/llamacpp/{}", "a".repeat(64)), &small);
    for name in ["updated", "box:5000/me/m", "both", "ollama.com/library/one"] {
        assert_eq!(check(&sandbox, &format!("--model {name}"))["planned"]["layers"], 41, "{name}");
    }
    let said = sandbox.run("ollama serve").stderr;
    assert!(said.contains("4 models") && !said.contains("llamacpp"), "{said}");
}

#[test]
fn a_name_that_leads_nowhere_is_told() {
    let sandbox = machine(&["3090"], NEW);
    let absent = blob(&sandbox, "absent").0;
    install(&sandbox, "good:latest", &Gguf::llama_8b());
    link(&sandbox, "ollama.com/library/empty/latest", &list(&sandbox, &[("llamacpp", &absent)]));
    link(&sandbox, "ollama.com/library/gone/latest", &absent);
    let said = sandbox.run("ollama serve").stderr;
    assert!(said.contains("warning: cannot plan for empty:latest and gone:latest: "), "{said}");
    assert!(said.contains("none of the manifests that it lists is downloaded"), "{said}");
}

#[test]
fn several_model_layers_are_shards() {
    let sandbox = machine(&["3090"], NEW);
    install(&sandbox, "whole:latest", &Gguf::llama_8b());
    Gguf::llama_8b().write_shards(sandbox.path("m"), 3);
    let layers = [1, 2, 3].map(|number| {
        let (digest, path) = blob(&sandbox, &format!("shard {number}"));
        fs::rename(sandbox.path(format!("m-0000{number}-of-00003.gguf")), path).unwrap();
        json!({ "mediaType": "application/vnd.ollama.image.model", "digest": digest })
    });
    sandbox.write(format!("{LIBRARY}/split/latest"), json!({ "layers": layers }).to_string());
    sandbox.write(format!("{LIBRARY}/short/latest"), json!({ "layers": layers[..2] }).to_string());
    let weights = |name| check(&sandbox, &format!("--model {name}"))["planned"]["gpus"][0]["weights_bytes"].as_u64();
    assert_eq!(weights("split"), Some(weights("whole").unwrap()));
    let said = sandbox.run("ollama serve").stderr;
    assert!(said.contains("cannot plan for short:latest") && said.contains("3 shards"), "{said}");
}
