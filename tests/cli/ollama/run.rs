//! What `ollama run` is told before the load.

use std::fs::File;
use std::net::{TcpListener, TcpStream};

use insta::assert_snapshot;
use serde_json::{Value, json};

use super::{OLD, install, machine};
use crate::support::Sandbox;
use crate::support::fake_tool::FakeTool;
use crate::support::gguf::Gguf;
use crate::support::server::{Reply, Server};

const GIB: u64 = 1 << 30;

/// A server with `loaded` in memory, which answers `/api/show` with `shown`.
fn serve(sandbox: &mut Sandbox, loaded: Value, shown: Option<Value>) -> Server {
    let server = Server::start(move |request| match (request.path.as_str(), &shown) {
        ("/api/version", _) => Reply::ok(json!({ "version": OLD }).to_string()),
        ("/api/ps", _) => Reply::ok(json!({ "models": loaded }).to_string()),
        ("/api/show", Some(shown)) if !request.body.contains("other") => Reply::ok(shown.to_string()),
        _ => Reply::new(404, "{}"),
    });
    sandbox.set("OLLAMA_HOST", server.url());
    server
}

fn shown(sandbox: &Sandbox, model: &Gguf, parameters: &str) -> Option<Value> {
    let modelfile = format!("# FROM m:latest\n\nFROM {}\n", model.write(sandbox.path("blob")).display());
    Some(json!({ "modelfile": modelfile, "parameters": parameters }))
}

fn with_8b(cards: &[&str], loaded: Value, parameters: &str) -> (Sandbox, Server) {
    let mut sandbox = machine(cards, OLD);
    let shown = shown(&sandbox, &Gguf::llama_8b(), parameters);
    let server = serve(&mut sandbox, loaded, shown);
    (sandbox, server)
}

#[test]
fn it_only_asks_and_leaves_stdin_to_the_client() {
    let (sandbox, server) = with_8b(&["4060"], json!([]), "");
    let input = File::open(sandbox.write("prompt", "piped text\n")).unwrap();
    let output = sandbox.guard().args(["ollama", "run", "m", "sum up"]).stdin(input).output().unwrap();
    assert_snapshot!(sandbox.finish(output), @"
    exit 0
    --- stderr
    vramguard: fits: m:latest needs 6.1 GiB of 7.7 GiB free, all 33 layers on the GPU, context 4096
    --- stdout
    run m sum up
    piped text
    ");
    let asked: Vec<_> = server.requests().into_iter().map(|request| request.path + &request.body).collect();
    assert_eq!(asked, ["/api/ps", r#"/api/show{"model":"m:latest"}"#, "/api/version"]);
    assert_eq!(sandbox.run("check ollama run m").status, Some(0));
}

#[test]
fn a_spill_is_foretold_with_its_remedy_and_the_client_runs_as_typed() {
    let (sandbox, _server) = with_8b(&["4060"], json!([]), "stop \"</s>\"\nnum_ctx        32768");
    assert_snapshot!(sandbox.run("ollama run m"), @"
    exit 0
    --- stderr
    vramguard: warning: m:latest (about 19 of 33 layers on the GPU) will spill to the CPU
    vramguard: m:latest needs 11.2 GiB (4.3 GiB weights + 4.0 GiB KV cache + 2.9 GiB to run); RTX 4060 has 7.7 GiB free
    vramguard: this would make it fit:
    vramguard:   KV cache  f16 → q8_0       OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1
    vramguard:   context   32768 → 21504    PARAMETER num_ctx 21504
    vramguard: running it as typed
    vramguard: note: the server's environment is out of reach, so its defaults are assumed
    vramguard: hint: with no restart, `/set parameter num_ctx 14336` in the chat makes it fit
    vramguard: hint: the server reads these variables at its start; `vramguard ollama serve` sets them
    --- stdout
    run m
    ");
    assert_eq!(sandbox.run("check ollama run m").status, Some(1));
}

#[test]
fn a_clients_context_beats_the_modelfiles_and_that_of_a_loaded_model() {
    let loaded = json!([{ "name": "m:latest", "size": 5 * GIB, "size_vram": 5 * GIB, "context_length": 4096 }]);
    for loaded in [json!([]), loaded] {
        let (sandbox, _server) = with_8b(&["4060"], loaded, "num_ctx 4096");
        assert_eq!(sandbox.run("check --num-ctx 4096 ollama run m").status, Some(0));
        let report = sandbox.run("check --format json --num-ctx 32768 ollama run m").json();
        assert_eq!((&report["asked"]["context"], &report["verdict"]), (&json!(32768), &json!("adjusted")));
        let run = sandbox.run("check --num-ctx 32768 ollama run m");
        assert!(run.stdout.contains("will spill to the CPU") && run.stdout.contains("PARAMETER num_ctx"), "{run}");
        install(&sandbox, "m:latest", &Gguf::llama_8b());
        assert!(sandbox.run("check --num-ctx 32768 ollama serve").stdout.contains("counts only for `ollama run`"));
    }
}

#[test]
fn a_model_that_no_setting_saves_still_runs() {
    let mut sandbox = machine(&["4060"], OLD);
    let shown = shown(&sandbox, &Gguf::qwen_14b(), "");
    let _server = serve(&mut sandbox, json!([]), shown);
    assert_snapshot!(sandbox.run("ollama run qwen3:14b"), @"
    exit 0
    --- stderr
    vramguard: warning: qwen3:14b (about 35 of 41 layers on the GPU) will spill to the CPU
    vramguard: qwen3:14b needs 9.2 GiB (8.0 GiB weights + 640 MiB KV cache + 645 MiB to run); RTX 4060 has 7.7 GiB free
    vramguard: no allowed setting avoids that: at best it is 1.2 GiB short on RTX 4060
    vramguard: running it as typed
    vramguard: note: the server's environment is out of reach, so its defaults are assumed
    --- stdout
    run qwen3:14b
    ");
    assert_eq!(sandbox.run("check ollama run qwen3:14b").status, Some(3));
}

#[test]
fn an_eviction_is_foretold() {
    for (card, evicts) in [("3060", true), ("h100", false)] {
        let loaded = json!([{ "name": "other:latest", "size": 9 * GIB, "size_vram": 9 * GIB }]);
        let (mut sandbox, _server) = with_8b(&[card], loaded, "num_ctx 4096");
        sandbox.hold(std::process::id(), 0, 9 << 10);
        let said = sandbox.run("ollama run m").stderr;
        assert!(said.starts_with("vramguard: fits"), "{said}");
        assert_eq!(said.contains("warning: loading m:latest will evict other:latest\n"), evicts, "{said}");
    }
}

#[test]
fn another_name_for_a_loaded_file_evicts_nothing() {
    let loaded = json!([{ "name": "twin:latest", "size": 6 * GIB, "size_vram": 6 * GIB }]);
    let (mut sandbox, _server) = with_8b(&["4060"], loaded, "");
    sandbox.hold(std::process::id(), 0, 6 << 10);
    assert_snapshot!(sandbox.run("ollama run m").stderr, @"vramguard: fits: m:latest needs 6.1 GiB of 7.7 GiB free, all 33 layers on the GPU, context 4096");
}

#[test]
fn a_loaded_model_adds_nothing_to_the_vram_that_is_given() {
    let loaded = json!([{ "name": "other:latest", "size": 9 * GIB, "size_vram": 9 * GIB }]);
    let (sandbox, _server) = with_8b(&["3060"], loaded, "");
    let report = sandbox.run("check --format json --vram 4G ollama run m").json();
    assert_eq!(report["asked"]["gpus"][0]["free_bytes"], 4 * GIB);
}

#[test]
fn a_missing_server_is_named() {
    let mut sandbox = machine(&["4060"], OLD);
    // A connected socket holds its port, on which nothing listens.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let holder = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let address = holder.local_addr().unwrap().to_string();
    let run = sandbox.set("OLLAMA_HOST", &address).run("check ollama run m");
    assert_eq!(run.stdout, format!("cannot check ollama: no Ollama server at http://{address}\n"));
}

#[test]
fn a_loaded_model_is_mentioned_only_if_it_has_spilled() {
    let loaded = |vram| json!([{ "name": "m:latest", "size": 11 * GIB, "size_vram": vram, "context_length": 32768 }]);
    let (sandbox, _server) = with_8b(&["4060"], loaded(11 * GIB), "");
    assert_eq!(sandbox.run("ollama run M").stderr, "");
    assert_snapshot!(sandbox.run("check ollama run m"), @"
    exit 0
    --- stdout
    m:latest is already loaded, wholly on the GPU
    ");
    let (mut sandbox, _server) = with_8b(&["4060"], loaded(7 * GIB), "");
    let runner = FakeTool::install(&mut sandbox, "ollama-runner");
    let mut runner = sandbox.command(&runner.steps("linger;").path).spawn().unwrap();
    sandbox.hold(runner.id(), 0, 7 << 10);
    let run = sandbox.run("ollama run m");
    runner.kill().unwrap();
    runner.wait().unwrap();
    assert_snapshot!(run, @"
    exit 0
    --- stderr
    vramguard: warning: m:latest is loaded, with 4.0 GiB of its 11.0 GiB on the CPU; after `ollama stop` it is placed afresh
    vramguard: warning: m:latest (about 19 of 33 layers on the GPU) will spill to the CPU
    vramguard: m:latest needs 11.2 GiB (4.3 GiB weights + 4.0 GiB KV cache + 2.9 GiB to run); RTX 4060 has 7.7 GiB free
    vramguard: this would make it fit:
    vramguard:   KV cache  f16 → q8_0       OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1
    vramguard:   context   32768 → 21504    OLLAMA_CONTEXT_LENGTH=21504
    vramguard: running it as typed
    vramguard: note: the server's environment is out of reach, so its defaults are assumed
    vramguard: hint: with no restart, `/set parameter num_ctx 14336` in the chat makes it fit
    vramguard: hint: the server reads these variables at its start; `vramguard ollama serve` sets them
    --- stdout
    run m
    ");
}

#[test]
#[cfg(target_os = "linux")]
fn the_servers_environment_counts_and_not_the_clients() {
    let mut sandbox = Sandbox::with_cards(&["4060"]);
    install(&sandbox, "m:latest", &Gguf::llama_8b());
    let _mock = serve(&mut sandbox, json!([]), None);
    let tool = FakeTool::install(&mut sandbox, "ollama");
    tool.steps("ready; linger;");
    let mut server = sandbox.command(&tool.path).arg("serve").env("OLLAMA_CONTEXT_LENGTH", "32768").spawn().unwrap();
    tool.wait_for("ready", 1);
    let report = sandbox.set("OLLAMA_CONTEXT_LENGTH", "2048").run("check --format json ollama run m").json();
    server.kill().unwrap();
    server.wait().unwrap();
    assert_eq!((&report["verdict"], &report["asked"]["context"]), (&json!("adjusted"), &json!(32768)));
    assert_eq!(report["env"], json!({}));
}

#[test]
fn a_file_out_of_reach_is_judged_from_the_servers_listing() {
    let mut sandbox = machine(&["4060"], OLD);
    let tensor = |name: &str, kind, shape: [u32; 2]| json!({ "name": name, "type": kind, "shape": shape });
    let listing = json!({
        "modelfile": "FROM /nonexistent/blob",
        "model_info": {
            "general.architecture": "llama", "llama.block_count": 1, "llama.context_length": 8192,
            "llama.embedding_length": 4096, "llama.attention.head_count": 32, "llama.attention.head_count_kv": 8,
            "llama.rope.freq_base": 0.5, "tokenizer.ggml.tokens": null,
        },
        "tensors": [tensor("token_embd.weight", "F16", [4096, 1024]), tensor("blk.0.ffn_up.weight", "Q8_0", [4096, 8192])],
    });
    let _server = serve(&mut sandbox, json!(null), Some(listing));
    let gpu = &sandbox.run("check --format json ollama run m").json()["asked"]["gpus"][0];
    assert_eq!((&gpu["weights_bytes"], &gpu["kv_bytes"]), (&json!((8 + 34) << 20), &json!(16 << 20)));
}

#[test]
fn what_cannot_be_judged_gets_one_line() {
    let mut sandbox = machine(&["4060"], OLD);
    let mut lines = String::new();
    let mut ask = |sandbox: &Sandbox, server: &Server, model| {
        let run = sandbox.run(&format!("ollama run {model}"));
        assert_eq!(run.stdout, format!("run {model}\n"));
        assert_eq!(sandbox.run(&format!("check ollama run {model}")).status, Some(4));
        lines += &run.stderr.replace(&server.url(), "URL");
    };
    let empty = serve(&mut sandbox, json!([]), None);
    ask(&sandbox, &empty, "missing");
    ask(&sandbox, &empty, "../m");
    for reply in [|| Reply::ok("<html>"), || Reply::new(502, ""), || Reply::ok(vec![b' '; 5 << 20]), Reply::stall] {
        let stranger = Server::start(move |_| reply());
        ask(sandbox.set("OLLAMA_HOST", stranger.url()), &stranger, "m");
    }
    assert_snapshot!(lines, @"
    vramguard: running ollama as typed, unchecked: missing:latest is not installed yet
    vramguard: running ollama as typed, unchecked: `../m` is not the name of a model
    vramguard: running ollama as typed, unchecked: URL/api/ps does not answer as Ollama does: expected value at line 1 column 1
    vramguard: running ollama as typed, unchecked: URL/api/ps answers 502 Bad Gateway
    vramguard: running ollama as typed, unchecked: URL/api/ps: the response body is larger than request limit: 4194304
    vramguard: running ollama as typed, unchecked: no answer from URL/api/ps: timeout: global
    ");
}
