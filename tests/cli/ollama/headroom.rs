//! How much Ollama is told to leave free, and how many models to keep loaded.

use insta::assert_snapshot;
use serde_json::json;

use super::{MIB, NEW, OLD, check, install, install_layers, machine, with_8b};
use crate::support::gguf::{Gguf, Q8_0};

#[test]
fn from_0_30_the_fitters_margin_is_narrowed_for_what_fits() {
    assert_snapshot!(with_8b(&["4060"], NEW, "65536").run("--margin exact ollama serve"), @"
    exit 0
    --- stderr
    vramguard: llama3.1:8b needs 13.0 GiB (4.3 GiB weights + 8.0 GiB KV cache + 752 MiB to run); RTX 4060 has 7.7 GiB free
    vramguard:   KV cache        f16 → q8_0           OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1
    vramguard:   context         65536 → 39936        OLLAMA_CONTEXT_LENGTH=39936
    vramguard:   VRAM left free  1.0 GiB → 313 MiB    LLAMA_ARG_FIT_TARGET=313
    vramguard: llama3.1:8b now needs 7.7 GiB, all 33 layers on the GPU
    --- stdout
    LLAMA_ARG_FIT_TARGET=313
    OLLAMA_CONTEXT_LENGTH=39936
    OLLAMA_FLASH_ATTENTION=1
    OLLAMA_KV_CACHE_TYPE=q8_0
    serve
    ");
}

#[test]
fn a_reserve_becomes_headroom_for_a_model_that_spills() {
    for (release, name, unit) in [(OLD, "OLLAMA_GPU_OVERHEAD", 1), (NEW, "LLAMA_ARG_FIT_TARGET", MIB)] {
        let sandbox = with_8b(&["3090"], release, "8192");
        assert_eq!(check(&sandbox, "--reserve 2G")["verdict"], "fits");
        install(&sandbox, "llama3.3:70b", &Gguf::llama_70b());
        let written: u64 = check(&sandbox, "--reserve 2G")["env"][name].as_str().unwrap().parse().unwrap();
        assert!((2048..2304).contains(&(written * unit / MIB)), "{name}={written}");
    }
}

#[test]
fn headroom_does_not_lower_the_default_context() {
    let mut sandbox = with_8b(&["3090"], OLD, "");
    install(&sandbox, "llama3.3:70b", &Gguf::llama_70b());
    assert_eq!(check(sandbox.set("VRAMGUARD_RESERVE", "2G"), "")["env"]["OLLAMA_CONTEXT_LENGTH"], "32768");
}

#[test]
fn a_projector_that_ollama_overlooks_gets_headroom() {
    let sandbox = machine(&["4060"], OLD);
    let files = [("model", &Gguf::sliding_window()), ("projector", &Gguf::projector())];
    install_layers(&sandbox, "vision:latest", &files, None);
    assert_snapshot!(sandbox.run("ollama serve"), @"
    exit 0
    --- stderr
    vramguard: vision:latest needs 10.2 GiB (7.6 GiB weights + 1.5 GiB KV cache + 1.1 GiB to run); RTX 4060 has 7.7 GiB free
    vramguard:   KV cache        f16 → q8_0         OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1
    vramguard:   VRAM left free  0 MiB → 1.2 GiB    OLLAMA_GPU_OVERHEAD=1258291200
    vramguard: warning: vision:latest (about 35 of 49 layers on the GPU) will spill to the CPU
    vramguard: note: with less left free, Ollama would put layers in VRAM that is reserved or needed
    --- stdout
    OLLAMA_FLASH_ATTENTION=1
    OLLAMA_GPU_OVERHEAD=1258291200
    OLLAMA_KV_CACHE_TYPE=q8_0
    serve
    ");
}

#[test]
fn a_second_model_may_not_eat_the_reserve() {
    let mut sandbox = with_8b(&["3090"], OLD, "32768");
    install(&sandbox, "mine:8b", &Gguf::llama_8b());
    assert_snapshot!(sandbox.set("VRAMGUARD_RESERVE", "6G").run("--dry-run ollama serve"), @"
    exit 0
    --- stderr
    vramguard: llama3.1:8b needs 11.2 GiB, which fits, but ollama itself would leave too little free
    vramguard:   VRAM left free  0 MiB → 6.0 GiB    OLLAMA_GPU_OVERHEAD=6442450944
    vramguard: now fits 2 models: llama3.1:8b needs 11.2 GiB, all 33 layers on the GPU
    vramguard: note: with less left free, Ollama would put layers in VRAM that is reserved or needed
    --- stdout
    env OLLAMA_GPU_OVERHEAD=6442450944 ollama serve
    ");
    sandbox.set("VRAMGUARD_RESERVE", "0").set("OLLAMA_CONTEXT_LENGTH", "8192");
    assert_eq!(check(&sandbox, "")["env"], json!({}));
}

#[test]
fn one_model_at_a_time_where_headroom_cannot_keep_a_second_out() {
    // The MoE model leaves no headroom to spare, and the one with a projector needs more than Ollama believes.
    let mut sandbox = machine(&["3090"], OLD);
    install(sandbox.set("OLLAMA_CONTEXT_LENGTH", "8192"), "llama3.1:8b", &Gguf::llama_8b_in(Q8_0));
    install(&sandbox, "qwen3:30b", &Gguf::moe());
    let files = [("model", &Gguf::sliding_window()), ("projector", &Gguf::projector())];
    install_layers(&sandbox, "vision:latest", &files, None);
    let loaded = |options| check(&sandbox, options)["env"]["OLLAMA_MAX_LOADED_MODELS"].take();
    assert_eq!(loaded("--margin exact --vram 19.8G"), "1");
    assert_eq!(loaded("--margin exact --vram 19.8G --keep models"), json!(null));
    assert_eq!(loaded("--margin exact --vram 80G"), json!(null));
}
