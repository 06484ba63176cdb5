//! The environment that `ollama serve` gets.

use insta::assert_snapshot;
use serde_json::json;

use super::{MIB, NEW, OLD, check, install, install_layers, machine, with_8b};
use crate::support::Sandbox;
use crate::support::gguf::{F16, Gguf, Q4_K, Q8_0, Shape};

fn cache_mib(sandbox: &Sandbox) -> u64 {
    check(sandbox, "")["asked"]["gpus"][0]["kv_bytes"].as_u64().unwrap() / MIB
}

#[test]
fn a_store_that_fits_changes_nothing() {
    let sandbox = with_8b(&["3090"], OLD, "'32768'");
    install(&sandbox, "qwen3:14b", &Gguf::qwen_14b());
    assert_snapshot!(sandbox.run("ollama serve"), @"
    exit 0
    --- stderr
    vramguard: fits 2 models: qwen3:14b needs 14.6 GiB of 23.7 GiB free, all 41 layers on the GPU, context 32768
    --- stdout
    OLLAMA_CONTEXT_LENGTH='32768'
    serve
    ");
}

#[test]
fn the_plan_satisfies_ollamas_own_guess() {
    // 24576 tokens would fit the card, but the real server then keeps one layer on the CPU.
    assert_snapshot!(with_8b(&["4060"], OLD, "32768").run("ollama serve"), @"
    exit 0
    --- stderr
    vramguard: llama3.1:8b needs 11.2 GiB (4.3 GiB weights + 4.0 GiB KV cache + 2.9 GiB to run); RTX 4060 has 7.7 GiB free
    vramguard:   KV cache  f16 → q8_0       OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1
    vramguard:   context   32768 → 21504    OLLAMA_CONTEXT_LENGTH=21504
    vramguard: llama3.1:8b now needs 7.7 GiB, all 33 layers on the GPU
    vramguard: hint: with `--min-ctx 32768` context would stay 32768, with 1.4 GiB of weights in RAM, at about 14 tokens/s
    --- stdout
    OLLAMA_CONTEXT_LENGTH=21504
    OLLAMA_FLASH_ATTENTION=1
    OLLAMA_KV_CACHE_TYPE=q8_0
    serve
    ");
}

#[test]
fn the_limit_and_the_models_that_spill_are_named() {
    let sandbox = with_8b(&["3060"], OLD, "32768");
    install(&sandbox, "qwen3:14b", &Gguf::qwen_14b());
    install(&sandbox, "llama3.3:70b", &Gguf::llama_70b());
    assert_snapshot!(sandbox.run("ollama serve"), @"
    exit 0
    --- stderr
    vramguard: qwen3:14b needs 13.7 GiB (8.0 GiB weights + 5.0 GiB KV cache + 779 MiB to run); RTX 3060 has 11.8 GiB free
    vramguard:   KV cache  f16 → q8_0    OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1
    vramguard: now fits 2 of 3 models: qwen3:14b needs 11.5 GiB, all 41 layers on the GPU
    vramguard: warning: llama3.3:70b (about 11 of 81 layers on the GPU) will spill to the CPU
    vramguard: warning: qwen3:14b will fit, but with less than the margin free
    --- stdout
    OLLAMA_CONTEXT_LENGTH=32768
    OLLAMA_FLASH_ATTENTION=1
    OLLAMA_KV_CACHE_TYPE=q8_0
    serve
    ");
    assert_eq!(check(&sandbox, "--model LLAMA3.1:8b")["planned"]["context"], 32768);
    assert_snapshot!(sandbox.run("check --model llama3.1 ollama serve"), @"
    exit 4
    --- stdout
    cannot check ollama: ~/.ollama/models: no model is called `llama3.1`; with its tag, it is installed as llama3.1:8b
    ");
}

#[test]
fn a_rewritten_environment_is_left_alone() {
    for release in [OLD, NEW] {
        let mut sandbox = with_8b(&["3060"], release, "131072");
        install(&sandbox, "qwen3:14b", &Gguf::qwen_14b());
        install(&sandbox, "llama3.3:70b", &Gguf::llama_70b());
        let first = check(&sandbox, "--reserve 300M");
        assert_eq!(first["verdict"], "adjusted");
        for (name, value) in first["env"].as_object().unwrap() {
            sandbox.set(name, value.as_str().unwrap());
        }
        assert_eq!(check(&sandbox, "--reserve 300M")["env"], json!({}), "{release}");
    }
}

#[test]
fn a_server_starts_even_if_nothing_fits() {
    let mut sandbox = machine(&["4060"], OLD);
    install(&sandbox, "llama3.3:70b", &Gguf::llama_70b());
    assert_snapshot!(sandbox.run("ollama serve"), @"
    exit 0
    --- stderr
    vramguard: llama3.3:70b needs 42.3 GiB (39.0 GiB weights + 1.2 GiB KV cache + 2.0 GiB to run); RTX 4060 has 7.7 GiB free
    vramguard:   KV cache  f16 → q8_0    OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1
    vramguard: warning: llama3.3:70b (about 11 of 81 layers on the GPU) will spill to the CPU
    --- stdout
    OLLAMA_FLASH_ATTENTION=1
    OLLAMA_KV_CACHE_TYPE=q8_0
    serve
    ");
    assert_snapshot!(sandbox.set("VRAMGUARD_RAM", "16G").run("ollama serve"), @"
    exit 0
    --- stderr
    vramguard: warning: llama3.3:70b (35.8 GiB in RAM, of 16.0 GiB available) may run out of memory
    vramguard: llama3.3:70b needs 42.3 GiB (39.0 GiB weights + 1.2 GiB KV cache + 2.0 GiB to run); RTX 4060 has 7.7 GiB free
    vramguard: no allowed setting avoids that: at best it is 18.8 GiB short on RAM
    vramguard: running it as typed
    --- stdout
    serve
    ");
}

#[test]
fn the_margin_never_costs_a_model_its_place_on_the_gpu() {
    let mut sandbox = machine(&["3060"], OLD);
    install(&sandbox, "qwen3:14b", &Gguf::qwen_14b());
    install(&sandbox, "qwen2.5:0.5b", &Gguf::qwen_half_b());
    assert_snapshot!(sandbox.set("OLLAMA_CONTEXT_LENGTH", "32768").run("--margin 1.5 ollama serve"), @"
    exit 0
    --- stderr
    vramguard: qwen3:14b needs 13.7 GiB (8.0 GiB weights + 5.0 GiB KV cache + 779 MiB to run); RTX 3060 has 11.8 GiB free
    vramguard:   KV cache  f16 → q8_0    OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1
    vramguard: now fits 2 models: qwen3:14b needs 11.5 GiB, all 41 layers on the GPU
    vramguard: warning: qwen3:14b will fit, but with less than the margin free
    --- stdout
    OLLAMA_CONTEXT_LENGTH=32768
    OLLAMA_FLASH_ATTENTION=1
    OLLAMA_KV_CACHE_TYPE=q8_0
    serve
    ");
}

#[test]
fn the_default_context_follows_the_cards() {
    for (card, context) in [("3060", 4096), ("3090", 32768), ("h100", 262_144)] {
        assert_eq!(check(&with_8b(&[card], OLD, "8k"), "")["asked"]["context"], context, "{card}");
    }
}

#[test]
fn slots_multiply_the_context_after_it_is_cut_to_the_trained_length() {
    let mut sandbox = with_8b(&["h100"], OLD, "1000000");
    assert_eq!(cache_mib(sandbox.set("OLLAMA_NUM_PARALLEL", "2")), 2 * 131_072 / 8);
}

#[test]
fn a_hybrid_model_gets_one_slot_only_in_releases_that_know_it() {
    let hybrid = Gguf::dense("nemotron_h", Shape::of([8, 4096, 14336, 32, 8, 128, 32000, 8192]), Q4_K);
    for (release, slots) in [(OLD, 2), ("0.24.0", 1), (NEW, 1)] {
        let mut sandbox = machine(&["3090"], release);
        install(&sandbox, "nemotron:latest", &hybrid);
        assert_eq!(cache_mib(sandbox.set("OLLAMA_NUM_PARALLEL", "2")), slots * 256, "{release}");
    }
}

#[test]
fn slots_go_only_after_the_context() {
    let mut sandbox = with_8b(&["4060"], OLD, "16384");
    let env = &check(sandbox.set("OLLAMA_NUM_PARALLEL", "8"), "")["env"];
    assert_eq!((&env["OLLAMA_NUM_PARALLEL"], &env["OLLAMA_CONTEXT_LENGTH"]), (&json!("2"), &json!("10240")));
}

#[test]
fn before_0_30_a_quantised_cache_needs_flash_attention_spelled_out() {
    let mut sandbox = with_8b(&["4060"], OLD, "16384");
    assert_eq!(cache_mib(sandbox.set("OLLAMA_KV_CACHE_TYPE", "Q8_0")), 2048);
    assert_eq!(check(&sandbox, "")["env"], json!({ "OLLAMA_FLASH_ATTENTION": "1" }));
    assert_eq!(cache_mib(sandbox.set("OLLAMA_FLASH_ATTENTION", "off")), 1088);
    assert_snapshot!(sandbox.set("OLLAMA_FLASH_ATTENTION", "0").run("ollama serve"), @"
    exit 0
    --- stderr
    vramguard: llama3.1:8b needs 8.2 GiB (4.3 GiB weights + 2.0 GiB KV cache + 1.9 GiB to run); RTX 4060 has 7.7 GiB free
    vramguard:   context  16384 → 13312    OLLAMA_CONTEXT_LENGTH=13312
    vramguard: llama3.1:8b now needs 7.6 GiB, all 33 layers on the GPU
    vramguard: warning: OLLAMA_KV_CACHE_TYPE=Q8_0 needs flash attention, which OLLAMA_FLASH_ATTENTION turns off; with it the cache stays f16
    --- stdout
    OLLAMA_CONTEXT_LENGTH=13312
    OLLAMA_FLASH_ATTENTION=0
    OLLAMA_KV_CACHE_TYPE=Q8_0
    serve
    ");
    assert_eq!(cache_mib(with_8b(&["4060"], NEW, "16384").set("OLLAMA_KV_CACHE_TYPE", "q8_0")), 1088);
}

#[test]
fn no_cache_type_is_set_that_one_model_cannot_load_with() {
    let odd_heads = Gguf::dense("llama", Shape::of([26, 3200, 8640, 32, 32, 100, 32000, 2048]), F16);
    for release in [OLD, NEW] {
        let sandbox = with_8b(&["3060"], release, "131072");
        let encoder = Gguf::dense("bert", Shape::of([12, 768, 3072, 12, 12, 64, 30522, 512]), F16);
        install(&sandbox, "embed:latest", &encoder.set("pooling_type", 1));
        assert_eq!(check(&sandbox, "")["env"]["OLLAMA_KV_CACHE_TYPE"], "q8_0", "{release}");
        install(&sandbox, "openllama:3b", &odd_heads);
        assert_eq!(check(&sandbox, "")["env"]["OLLAMA_KV_CACHE_TYPE"], json!(null), "{release}");
    }
}

#[test]
fn from_0_30_llama_servers_own_variables_reach_every_model() {
    let mut sandbox = with_8b(&["3060"], NEW, "8192");
    install(&sandbox, "llama3.3:70b", &Gguf::llama_70b());
    let notes = &check(sandbox.set("LLAMA_ARG_FIT", "off"), "")["notes"];
    assert_eq!(notes[0], "warning: llama3.3:70b (LLAMA_ARG_FIT is off) may run out of memory");
    assert_eq!(check(sandbox.set("LLAMA_ARG_N_GPU_LAYERS", "20"), "")["verdict"], "unknown");
}

#[test]
fn a_modelfile_beats_the_environment() {
    let mut sandbox = machine(&["4060"], OLD);
    let (model, context) = (Gguf::llama_8b(), json!({ "num_ctx": 2048, "stop": ["</s>"] }));
    install_layers(&sandbox, "short:latest", &[("model", &model)], Some(context));
    assert_eq!(cache_mib(sandbox.set("OLLAMA_CONTEXT_LENGTH", "131072")), 256);
    install_layers(&sandbox, "long:latest", &[("model", &model)], Some(json!({ "num_ctx": 65536 })));
    install_layers(&sandbox, "forced:latest", &[("model", &Gguf::qwen_14b())], Some(json!({ "num_gpu": 99 })));
    install_layers(&sandbox, "cpu:latest", &[("model", &Gguf::qwen_14b())], Some(json!({ "num_gpu": 0 })));
    assert_snapshot!(sandbox.run("ollama serve"), @r"
    exit 0
    --- stderr
    vramguard: fits 2 of 4 models: short:latest needs 5.8 GiB of 7.7 GiB free, all 33 layers on the GPU, context 2048
    vramguard: warning: forced:latest (its Modelfile sets num_gpu) may run out of memory
    vramguard: warning: long:latest (about 6 of 33 layers on the GPU; its Modelfile sets num_ctx 65536) will spill to the CPU
    vramguard: hint: long:latest fits at a context of 14336; to give it that, run: printf '%s\n' 'FROM long:latest' 'PARAMETER num_ctx 14336' | ollama create long:latest -f /dev/stdin
    --- stdout
    OLLAMA_CONTEXT_LENGTH=131072
    serve
    ");
}

#[test]
fn an_encoder_inside_the_file_is_counted() {
    let shape = Shape::of([34, 2560, 10240, 8, 4, 256, 262_208, 131_072]);
    let text = Gguf::dense("gemma3", shape, Q4_K).set("attention.sliding_window", 1024);
    let vision = text.clone().set("vision.embedding_length", 1152).set("vision.block_count", 27);
    let vision = vision.tensor("v.blk.0.attn_q.weight", &[1024, 1 << 18], F16);
    for release in [OLD, NEW] {
        let weights = [&text, &vision].map(|model| {
            let sandbox = machine(&["3090"], release);
            install(&sandbox, "gemma3:4b", model);
            check(&sandbox, "")["asked"]["gpus"][0]["weights_bytes"].as_u64().unwrap()
        });
        assert_eq!(weights[1] - weights[0], 512 * MIB, "{release}");
    }
}

#[test]
fn ollamas_own_engine_is_estimated_close_to_what_it_allocates() {
    let embedder = Gguf::dense("qwen3", Shape::of([28, 1024, 3072, 16, 8, 128, 151_669, 32768]), Q8_0);
    // MiB of weights, cache and graph that 0.17.0 reported on a simulated RTX 3090, at 32768 tokens.
    for (model, allocated) in [
        (Gguf::qwen_14b(), 8162 + 5120 + 288),
        (Gguf::moe(), 17524 + 3072 + 218),
        (Gguf::sliding_window(), 6956 + 2528 + 247),
        (embedder.without("output.weight").set("pooling_type", 3), 604 + 3584 + 1616),
    ] {
        let sandbox = machine(&["3090"], OLD);
        install(&sandbox, "m:latest", &model);
        let gpu = &check(&sandbox, "")["asked"]["gpus"][0];
        let parts = ["weights_bytes", "kv_bytes", "compute_bytes"].map(|part| gpu[part].as_u64().unwrap() / MIB);
        assert!((allocated..allocated + 160).contains(&parts.iter().sum::<u64>()), "{parts:?} for {allocated}");
    }
}

#[test]
fn without_a_gpu_the_plan_is_for_ram() {
    let mut sandbox = with_8b(&["4060"], OLD, "131072");
    sandbox.set("CUDA_VISIBLE_DEVICES", "-1").set("VRAMGUARD_RAM", "12G");
    assert_snapshot!(sandbox.run("--dry-run ollama serve"), @"
    exit 0
    --- stderr
    vramguard: llama3.1:8b needs 21.2 GiB of RAM; 12.0 GiB is available
    vramguard:   KV cache  f16 → q8_0         OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1
    vramguard:   context   131072 → 105472    OLLAMA_CONTEXT_LENGTH=105472
    vramguard: llama3.1:8b now needs 12.0 GiB of RAM, no GPU in use
    --- stdout
    env OLLAMA_CONTEXT_LENGTH=105472 OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE=q8_0 ollama serve
    ");
}

#[test]
fn a_model_too_large_for_one_card_is_planned_over_both() {
    let mut sandbox = machine(&["4060", "3060"], OLD);
    install(&sandbox, "qwen3:14b", &Gguf::qwen_14b());
    let report = check(sandbox.set("OLLAMA_CONTEXT_LENGTH", "32768"), "");
    assert_eq!(report["verdict"], "fits");
    assert!(report["planned"]["gpus"].as_array().unwrap().iter().all(|gpu| gpu["weights_bytes"] != 0));
    assert_eq!(check(sandbox.set("CUDA_VISIBLE_DEVICES", "0"), "")["verdict"], "adjusted");
}

#[test]
fn ollama_sees_less_free_on_a_second_card() {
    let mixtral =
        Gguf::dense("llama", Shape::of([32, 4096, 14336, 32, 8, 128, 32000, 32768]), Q4_K).experts(8, 2, 14336);
    let mut sandbox = machine(&["3090", "3090"], OLD);
    install(sandbox.set("OLLAMA_NUM_PARALLEL", "4").set("OLLAMA_CONTEXT_LENGTH", "32768"), "mixtral:8x7b", &mixtral);
    // At 23552, which both cards would hold if it saw all that is free, 0.17.0 places 31 of the 33 layers.
    assert_eq!(check(&sandbox, "")["planned"]["context"], 22528);
}

#[test]
fn other_subcommands_pass_through_in_silence() {
    let sandbox = with_8b(&["4060"], OLD, "131072");
    sandbox.write("sim/gpus", "not a card");
    for line in ["list", "pull llama3.1", "ps", "stop m", "serve --help", "runner --model m", "run", "run glm:cloud"] {
        let run = sandbox.run(&format!("ollama {line}"));
        assert_eq!((run.stderr, run.stdout), (String::new(), format!("OLLAMA_CONTEXT_LENGTH=131072\n{line}\n")));
    }
}
