//! One model's trouble costs another nothing.

use insta::assert_snapshot;
use serde_json::json;

use super::{NEW, OLD, check, install, machine, with_8b};
use crate::support::gguf::{F16, Gguf, Q4_K, Shape};

fn qwen_32b() -> Gguf {
    Gguf::dense("qwen3", Shape::of([64, 5120, 25600, 64, 8, 128, 151_936, 40960]), Q4_K)
}

fn embedder() -> Gguf {
    Gguf::dense("bert", Shape::of([12, 768, 3072, 12, 12, 64, 30522, 512]), F16).set("pooling_type", 1)
}

#[test]
fn a_typed_context_stays_for_a_model_that_fits_at_it() {
    for release in [OLD, NEW] {
        let sandbox = with_8b(&["3090"], release, "65536");
        install(&sandbox, "qwen3:32b", &qwen_32b());
        install(&sandbox, "embed:latest", &embedder());
        let env = &check(&sandbox, "")["env"];
        assert_eq!((&env["OLLAMA_CONTEXT_LENGTH"], &env["OLLAMA_MAX_LOADED_MODELS"]), (&json!(null), &json!(null)));
        let without_8b = check(&sandbox, "--model qwen3:32b,embed");
        assert!(without_8b["planned"]["context"].as_u64().unwrap() < 40960, "{without_8b}");
    }
}

#[test]
fn a_model_that_spills_comes_with_the_line_that_cures_it() {
    let sandbox = with_8b(&["3090"], OLD, "65536");
    install(&sandbox, "qwen3:32b", &qwen_32b());
    assert_snapshot!(sandbox.run("ollama serve"), @r"
    exit 0
    --- stderr
    vramguard: fits 1 of 2 models: llama3.1:8b needs 17.5 GiB of 23.7 GiB free, all 33 layers on the GPU, context 65536
    vramguard: warning: qwen3:32b (about 53 of 65 layers on the GPU) will spill to the CPU
    vramguard: hint: qwen3:32b fits at a context of 10240; to give it that, run: printf '%s\n' 'FROM qwen3:32b' 'PARAMETER num_ctx 10240' | ollama create qwen3:32b -f /dev/stdin
    --- stdout
    OLLAMA_CONTEXT_LENGTH=65536
    serve
    ");
}

#[test]
fn a_default_context_is_not_cut_below_16384_for_another_model() {
    let sandbox = with_8b(&["3090"], OLD, "");
    install(&sandbox, "qwen3:32b", &qwen_32b());
    // With the reserve, the large model would need a context below 16384.
    let contexts = ["3G", "0"].map(|size| check(&sandbox, &format!("--reserve {size}"))["planned"]["context"].take());
    assert_eq!(contexts[0], 32768);
    assert!((16384..32768).contains(&contexts[1].as_u64().unwrap()), "{contexts:?}");
}

#[test]
fn typed_slots_stay_for_a_model_that_fits_with_them() {
    let mut sandbox = with_8b(&["3090"], OLD, "8192");
    install(sandbox.set("OLLAMA_NUM_PARALLEL", "4"), "qwen3:32b", &qwen_32b());
    assert_eq!(check(&sandbox, "")["planned"]["slots"], 4);
}

#[test]
fn a_models_section_of_the_config_counts_however_many_models_there_are() {
    let mut sandbox = machine(&["3060"], OLD);
    install(sandbox.set("OLLAMA_CONTEXT_LENGTH", "40960"), "qwen3:14b", &Gguf::qwen_14b());
    assert!(sandbox.run("ollama serve").stdout.contains("OLLAMA_CONTEXT_LENGTH=25600"));
    sandbox.write(".config/vramguard/config.toml", "[models.'qwen3*']\nkeep = ['ctx']");
    for _ in 0..2 {
        let run = sandbox.run("ollama serve");
        assert!(run.status == Some(0) && run.stdout.contains("OLLAMA_CONTEXT_LENGTH=40960"), "{run}");
        install(&sandbox, "embed:latest", &embedder());
    }
}
