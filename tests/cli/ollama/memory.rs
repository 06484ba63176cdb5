//! What the bundled llama-server is asked for, from 0.30.

use serde_json::{Value, json};

use super::{NEW, OLD, check, install, install_layers, machine, with_8b};
use crate::machine::{add_apu, add_process, with_tree};
use crate::support::gguf::Gguf;
use crate::support::server::{Reply, Server};

/// The estimate as asked, for one model with these layers and parameters.
fn asked(cards: &[&str], files: &[(&str, &Gguf)], parameters: Value, variables: &[(&str, &str)]) -> Value {
    let mut sandbox = machine(cards, NEW);
    install_layers(&sandbox, "m:latest", files, Some(parameters));
    variables.iter().for_each(|(name, value)| _ = sandbox.set(name, value));
    check(&sandbox, "")["asked"].clone()
}

fn on_gpu(estimate: &Value, gpu: usize, part: &str) -> u64 {
    estimate["gpus"][gpu][format!("{part}_bytes")].as_u64().unwrap()
}

#[test]
fn a_models_own_heads_draft_only_when_its_modelfile_asks() {
    let model = Gguf::llama_8b().set("nextn_predict_layers", 1);
    let cache = |parameters| on_gpu(&asked(&["3090"], &[("model", &model)], parameters, &[]), 0, "kv");
    assert_eq!(cache(json!({})), cache(json!({ "draft_num_predict": 0 })));
    assert!(cache(json!({})) < cache(json!({ "draft_num_predict": 3 })));
}

#[test]
fn a_draft_layer_is_on_unless_turned_off_and_its_cache_stays_f16() {
    let (model, draft) = (Gguf::llama_8b(), Gguf::qwen_half_b());
    let cache = |kind, parameters| {
        let variables = [("OLLAMA_KV_CACHE_TYPE", kind), ("OLLAMA_FLASH_ATTENTION", "1")];
        on_gpu(&asked(&["3090"], &[("model", &model), ("draft", &draft)], parameters, &variables), 0, "kv")
    };
    let of_draft = |kind| cache(kind, json!({})) - cache(kind, json!({ "draft_num_predict": 0 }));
    // 24 blocks of 2 heads of 64, keys and values, at the default context of this card.
    assert_eq!(["f16", "q4_0"].map(of_draft), [24 * 2 * 64 * 2 * 2 * 32768; 2]);
}

#[test]
fn main_gpu_keeps_a_model_to_that_gpu() {
    let context = [("OLLAMA_CONTEXT_LENGTH", "4096"), ("OLLAMA_SCHED_SPREAD", "1")];
    let estimate = asked(&["3090", "3060"], &[("model", &Gguf::llama_8b())], json!({ "main_gpu": 1 }), &context);
    assert!(on_gpu(&estimate, 0, "weights") == 0 && on_gpu(&estimate, 1, "weights") > 0, "{estimate}");
}

#[test]
fn weights_are_copied_when_the_modelfile_says_so_or_no_gpu_is_used() {
    let is_mapped =
        |parameters| asked(&["3090"], &[("model", &Gguf::llama_8b())], parameters, &[])["mapped_bytes"] != 0;
    let cases =
        [json!({}), json!({ "use_mmap": false }), json!({ "num_gpu": 0 }), json!({ "num_gpu": 0, "use_mmap": true })];
    assert_eq!(cases.map(is_mapped), [true, false, false, true]);
}

#[test]
fn a_small_card_without_flash_attention_gets_a_batch_of_256() {
    let compute = |card, parameters| {
        let variables = [("OLLAMA_FLASH_ATTENTION", "0"), ("OLLAMA_CONTEXT_LENGTH", "8192")];
        on_gpu(&asked(&[card], &[("model", &Gguf::llama_8b())], parameters, &variables), 0, "compute")
    };
    assert_eq!(compute("4060", json!({})), compute("4060", json!({ "num_batch": 256 })));
    assert_eq!(compute("3060", json!({})), compute("3060", json!({ "num_batch": 512 })));
}

#[test]
fn a_card_that_is_driven_through_vulkan_keeps_the_usual_batch() {
    let variables =
        [("OLLAMA_LLM_LIBRARY", "vulkan"), ("OLLAMA_FLASH_ATTENTION", "0"), ("OLLAMA_CONTEXT_LENGTH", "8192")];
    let compute =
        |parameters| on_gpu(&asked(&["4060"], &[("model", &Gguf::llama_8b())], parameters, &variables), 0, "compute");
    assert!(compute(json!({})) > compute(json!({ "num_batch": 256 })));
}

#[test]
fn an_integrated_radeon_is_used_only_on_request_and_then_read_into_directly() {
    let estimate = |release, enable| {
        let mut sandbox = with_tree(machine(&[], release));
        sandbox.unset("LD_LIBRARY_PATH");
        add_apu(&sandbox, 512, 16000);
        install(&sandbox, "m:latest", &Gguf::llama_8b());
        let report = check(sandbox.set("OLLAMA_IGPU_ENABLE", enable), "");
        assert!(report["asked"].is_object(), "{report}");
        report["asked"].clone()
    };
    let estimates = [(OLD, ""), (NEW, ""), (NEW, "1")].map(|(release, enable)| estimate(release, enable));
    assert_eq!(estimates.each_ref().map(|estimate| estimate["gpus"].as_array().unwrap().len()), [1, 0, 1]);
    assert_eq!(estimates[2]["mapped_bytes"], 0);
}

#[test]
fn a_runners_prompt_cache_is_counted_in_ram() {
    let shows_cache = |release| {
        let report = with_8b(&["3090"], release, "4096").run("check ollama serve").stdout;
        report.lines().any(|line| line.contains("prompt caches") && line.contains("8.0 GiB"))
    };
    assert_eq!([OLD, NEW].map(shows_cache), [false, true]);
}

#[test]
fn the_loss_of_ollamas_own_retry_is_said() {
    let sandbox = machine(&["3090"], NEW);
    install(&sandbox, "m:latest", &Gguf::llama_8b());
    let run = sandbox.run("--reserve 16G ollama serve");
    assert!(run.stdout.contains("OLLAMA_CONTEXT_LENGTH=") && run.stderr.contains("no longer retries"), "{run}");
}

#[test]
fn a_llama_server_is_ollamas_only_if_ollama_started_it() {
    let mut sandbox = with_tree(machine(&["3060", "3060"], NEW));
    let model = Gguf::llama_8b().write(sandbox.path("blob"));
    let server = Server::start(move |request| {
        let answer = match request.path.as_str() {
            "/api/ps" => json!({ "models": [{ "name": "other:latest", "size": 1 << 30, "size_vram": 1 << 30 }] }),
            _ => json!({ "version": NEW, "modelfile": format!("FROM {}", model.display()) }),
        };
        Reply::ok(answer.to_string())
    });
    add_process(&sandbox, 50, 1, "/opt/ollama serve");
    for (pid, parent, gpu) in [(60, 1, 0), (61, 50, 1)] {
        add_process(&sandbox, pid, parent, "/opt/llama-server");
        sandbox.hold(pid, gpu, 9000);
    }
    let report = sandbox.set("OLLAMA_HOST", server.url()).run("check --format json ollama run m").json();
    assert_eq!([0, 1].map(|gpu| on_gpu(&report["asked"], gpu, "free") >> 20), [3032, 12032]);
    let gpus = &sandbox.run("status --format json").json()["gpus"];
    assert_eq!([0, 1].map(|gpu| &gpus[gpu]["holders"][0]["role"]), ["program", "ollama"]);
}
