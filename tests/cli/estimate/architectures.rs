//! The caches of unusual architectures. `tests/lab/architectures.py` holds the same formulas against a real engine.

use serde_json::Value;

use crate::support::Sandbox;
use crate::support::gguf::{F16, Gguf, Q4_K, Q6_K, Q8_0, Shape};

const MIB: f64 = (1 << 20) as f64;

fn check(file: &Gguf, flags: &str) -> Value {
    let sandbox = Sandbox::new();
    file.write_header(sandbox.path("m.gguf"));
    sandbox.run(&format!("check --format json --vram 900G --ram 900G llama-server -m m.gguf -ngl 999 {flags}")).json()
}

fn cache_mib(file: &Gguf, flags: &str) -> f64 {
    check(file, flags)["asked"]["gpus"][0]["kv_bytes"].as_f64().unwrap() / MIB
}

fn compute_mib(file: &Gguf, flags: &str) -> f64 {
    check(file, flags)["asked"]["gpus"][0]["compute_bytes"].as_f64().unwrap() / MIB
}

/// Eight blocks, each of which takes 32 MiB at `SMALL`, or 2 MiB with a window of 1.
fn small(architecture: &str) -> Gguf {
    Gguf::dense(architecture, Shape::of([8, 1024, 1024, 8, 8, 128, 1024, 131_072]), Q4_K)
}
const SMALL: &str = "-c 8192 -np 1 -ub 256";

fn deepseek_v4_flash() -> Gguf {
    let ratios: Vec<u32> = (0..43).map(|block| if block < 2 { 0 } else { [4, 128][block % 2] }).collect();
    Gguf::dense("deepseek4", Shape::of([43, 4096, 2048, 64, 1, 512, 129_280, 1 << 20]), Q4_K)
        .experts(256, 6, 2048)
        .set("attention.sliding_window", 128)
        .set("attention.compress_ratios", ratios)
        .set("attention.indexer.head_count", 64)
        .set("attention.indexer.key_length", 128)
        .set("hyper_connection.count", 4)
}

/// The figures are from the logs in ggml-org/llama.cpp issues 25468 and 27680.
#[test]
fn deepseek_v4_keeps_a_window_and_compressed_rows() {
    // The first figure leaves out the compressors' state, which is logged apart.
    let state = 11.640_625;
    assert_eq!((cache_mib(&deepseek_v4_flash(), "-c 131072 -np 1 -cmoe") - state).round(), 892.0);
    let large_batch = cache_mib(&deepseek_v4_flash(), "-c 64000 -np 1 -b 4096 -ub 4096 -ctk bf16 -ctv bf16");
    assert!((615.0..620.0).contains(&large_batch), "{large_batch}");
}

#[test]
fn deepseek_v4_gives_each_slot_all_of_a_unified_context() {
    let cache = |slots| cache_mib(&deepseek_v4_flash(), &format!("-c 131072 -kvu -np {slots}"));
    assert_eq!(cache(4), 4.0 * cache(1));
}

/// Each block is Mamba, experts or attention. The experts work at a width of 2048, and have no gate.
fn nemotron_3_ultra() -> Gguf {
    let kind = |block: u32| b"MEMEMEMEA"[block as usize % 9];
    let mut file = Gguf::dense("nemotron_h_moe", Shape::of([108, 8192, 5120, 64, 2, 128, 131_072, 262_144]), Q4_K)
        .set("attention.head_count_kv", (0..108).map(|block| 2 * u32::from(kind(block) == b'A')).collect::<Vec<_>>())
        .set("ssm.conv_kernel", 4)
        .set("ssm.inner_size", 16384)
        .set("ssm.state_size", 128)
        .set("ssm.group_count", 8);
    for block in 0..108 {
        let name = |part| format!("blk.{block}.ffn_{part}.weight");
        file = file.without(&name("gate")).without(&name("up")).without(&name("down"));
        if kind(block) == b'E' {
            file = file.tensor(&name("up_exps"), &[2048, 5120, 512], Q4_K);
            file = file.tensor(&name("down_exps"), &[5120, 2048, 512], if block % 2 == 0 { Q4_K } else { Q6_K });
        }
    }
    file.set("expert_count", 512).set("expert_used_count", 22).set("expert_feed_forward_length", 5120)
}

/// ggml-org/llama.cpp issue 24175 logs 189 MiB for 12 blocks of attention, and 1576.5 for 48 of Mamba.
#[test]
fn nemotron_3_ultra_has_one_kind_of_memory_in_each_block() {
    assert_eq!(cache_mib(&nemotron_3_ultra(), "-c 16128 -ub 1024 -np 4 -kvu"), 189.0 + 1576.5);
}

/// The same issue has about 7400 MiB with the experts in RAM, and 42 for a batch too small to borrow them. The experts'
/// widths and types here are assumed, so this shows only that two of their matrices are charged.
#[test]
fn nemotron_3_ultra_borrows_two_matrices_unless_the_batch_is_small() {
    let compute = |batch| compute_mib(&nemotron_3_ultra(), &format!("-c 16128 -ub {batch} -np 4 -kvu -cmoe"));
    assert!((7400.0..9500.0).contains(&compute(1024)), "{}", compute(1024));
    assert!((42.0..200.0).contains(&compute(16)), "{}", compute(16));
}

/// ggml-org/llama.cpp issue 27953 logs 650 MiB of weights and 1164 of compute for Qwen3.8-Flash-Next in Q8_0.
#[test]
fn qwen4exps_borrowed_experts_are_covered_closely() {
    let file = Gguf::dense("qwen4exp", Shape::of([48, 2560, 640, 24, 2, 256, 248_320, 262_144]), Q8_0)
        .experts(512, 10, 640)
        .set("ssm.conv_kernel", 4)
        .set("ssm.state_size", 128)
        .set("ssm.group_count", 16)
        .set("ssm.inner_size", 6144)
        .set("attention.indexer.head_count", 4)
        .set("attention.indexer.key_length", 128)
        .set("hyper_connection.count", 4);
    let compute = compute_mib(&file, "-c 65536 -ngl 1 -np 1");
    assert!((1164.0..1400.0).contains(&compute), "{compute}");
}

/// Forty-eight blocks, as in ggml-org/llama.cpp issue 27953; the widths are Qwen3-Next's.
fn qwen4exp() -> Gguf {
    Gguf::dense("qwen4exp", Shape::of([48, 2048, 512, 16, 2, 256, 151_936, 262_144]), Q4_K)
        .set("ssm.conv_kernel", 4)
        .set("ssm.state_size", 128)
        .set("ssm.group_count", 16)
        .set("ssm.inner_size", 4096)
        .set("attention.indexer.head_count", 4)
        .set("attention.indexer.key_length", 128)
        .set("hyper_connection.count", 4)
        .set("ple.layers", vec![1])
        .set("ple.ngram_size", 3)
        .set("ple.conv_kernel", 4)
        .tensor("per_layer_token_embd.weight", &[160, 170_000_000], Q8_0)
}

#[test]
fn qwen4exp_caches_one_block_in_four_with_an_indexer() {
    let (attention, indexer, state, ngrams) = (12.0 * 128.0, 12.0 * 32.0, 36.0 * 2.093_75, 0.281_25);
    assert_eq!(cache_mib(&qwen4exp(), "-c 65536 -np 1"), attention + indexer + state + ngrams);
}

#[test]
fn a_list_in_the_header_wins_over_the_table() {
    let three = vec![true, true, true, false, false, false, false, false];
    for name in ["gemma3", "gpt-oss", "gemma4", "novel"] {
        let file =
            small(name).set("attention.sliding_window", 1).set("attention.sliding_window_pattern", three.clone());
        assert_eq!(cache_mib(&file, SMALL), 3.0 * 2.0 + 5.0 * 32.0, "{name}");
    }
    for name in ["qwen3next", "novel"] {
        let file = small(name).set("ssm.inner_size", 1024).set("ssm.state_size", 256);
        assert_eq!(
            cache_mib(&file.set("attention.recurrent_layers", three.clone()), SMALL),
            3.0 + 5.0 * 32.0,
            "{name}"
        );
    }
}

/// No build in the lab has these, or its test models leave the feature off. The sizes follow the source of 1.0.0.
#[test]
fn loops_shared_caches_and_further_states_are_counted() {
    let latent = |name| small(name).set("attention.key_length_mla", 64).set("attention.value_length_mla", 64);
    let indexed = latent("mistral-large4").set("attention.indexer.key_length", 128);
    let looped = small("inkling2_loop").set("loop.start", 2).set("loop.end", 6).set("loop.count", 3);
    let compressed = small("deepseek41")
        .set("attention.head_count_kv", 1)
        .set("attention.sliding_window", 1)
        .set("attention.indexer.key_length", 128)
        .set("attention.compress_ratios", vec![0, 0, 2, 2, 2, 1, 1, 1])
        .set("attention.kv_source_layers", vec![2, 5]);
    for (file, expected) in [
        (small("nanbeige").set("num_loops", 2), 16.0 * 32.0),
        (looped.set("shortconv.l_cache", 5), 16.0 * (32.0 + 0.0625)),
        (small("graniteswitch"), 8.0 * 32.0 + 4.0),
        (small("minimax-01"), 32.0 + 7.0 * 0.5),
        (indexed.clone().set("attention.kv_source_map", vec![0, 0, 0, 0, 4, 4, 4, 4]), 2.0 * 16.0 + 8.0 * 2.0),
        (indexed.tensor("blk.0.indexer.attn_k.weight", &[1024, 128], F16), 8.0 * 16.0 + 2.0),
        (compressed, 8.0 * 0.125 + 2.0 + 4.0 + 3.0 / 1024.0),
        (small("gemma4-assistant").set("nextn_predict_layers", 8), 0.0),
    ] {
        assert_eq!(cache_mib(&file, SMALL), expected);
    }
}

#[test]
fn a_value_that_no_formula_needs_is_no_reason_to_refuse() {
    let keys = ["pooling_type", "ssm.inner_size", "attention.sliding_window_pattern", "attention.key_length_swa"];
    let file = keys.iter().fold(small("llama"), |file, key| file.set(key, u32::MAX));
    assert_eq!(cache_mib(&file, SMALL), 8.0 * 32.0);
}

/// ggml-org/llama.cpp issue 27680 logs a compute buffer of 2570 MiB.
#[test]
fn deepseek_v4s_large_batch_is_covered_closely() {
    let compute = compute_mib(&deepseek_v4_flash(), "-c 64000 -np 1 -b 4096 -ub 4096 -ctk bf16 -ctv bf16 -cmoe");
    assert!((2570.0..3000.0).contains(&compute), "{compute}");
}
