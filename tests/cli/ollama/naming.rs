//! Each line of a report on several models shows the figures of one, and names it.

use insta::assert_snapshot;

use super::{OLD, install, with_8b};
use crate::support::gguf::{Gguf, Q4_K, Shape};

#[test]
fn the_neediest_model_can_change_with_the_settings() {
    let sandbox = with_8b(&["3060"], OLD, "32768");
    install(&sandbox, "qwen3:14b", &Gguf::qwen_14b());
    install(&sandbox, "wide:3b", &Gguf::dense("llama", Shape::of([32, 3072, 8192, 32, 32, 96, 32064, 131_072]), Q4_K));
    assert_snapshot!(sandbox.run("ollama serve").stderr, @"
    vramguard: wide:3b needs 17.5 GiB (2.1 GiB weights + 12.0 GiB KV cache + 3.3 GiB to run); RTX 3060 has 11.8 GiB free
    vramguard:   KV cache  f16 → q8_0    OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_FLASH_ATTENTION=1
    vramguard: now fits 3 models: qwen3:14b needs 11.5 GiB, all 41 layers on the GPU
    vramguard: warning: qwen3:14b will fit, but with less than the margin free
    ");
    let table = sandbox.run("check ollama serve").stdout;
    assert_snapshot!(table.lines().next().unwrap(), @"RTX 3060: 11.8 GiB free of 12.0 GiB, for wide:3b, then qwen3:14b");
}

#[test]
fn on_several_gpus_the_need_is_that_of_one_model() {
    let sandbox = with_8b(&["3060", "3060"], OLD, "32768");
    install(&sandbox, "qwen3:14b", &Gguf::qwen_14b());
    let (both, alone) = (sandbox.run("ollama serve").stderr, sandbox.run("--model qwen3:14b ollama serve").stderr);
    assert_eq!(both.strip_prefix("vramguard: fits 2 models: "), Some(&alone["vramguard: fits: ".len()..]));
}
