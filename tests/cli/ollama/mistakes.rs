//! Variables that fail or do nothing.

use insta::assert_snapshot;

use super::{NEW, OLD, with_8b};

fn warnings(release: &str, assignments: &str) -> String {
    let mut sandbox = with_8b(&["h100"], release, "4096");
    for (name, value) in assignments.split(' ').filter_map(|assignment| assignment.split_once('=')) {
        sandbox.set(&format!("OLLAMA_{name}"), value);
    }
    sandbox.run("--quiet ollama serve").stderr
}

#[test]
fn each_gets_one_warning() {
    let said = [
        (OLD, "FLASH_ATTENTION=0 KV_CACHE_TYPE=q8_0"),
        (NEW, "FLASH_ATTENTION=0 KV_CACHE_TYPE=q8_0"),
        (OLD, "KV_CACHE_TYPE=q8_0"),
        (OLD, "KV_CACHE_TYPE=q5_1"),
        (NEW, "KV_CACHE_TYPE=q8"),
        (OLD, "CONTEXT_LENGTH=32k"),
        (OLD, "GPU_OVERHEAD=1GiB"),
        (NEW, "GPU_OVERHEAD=1000"),
        (OLD, "FLASH_ATTENTION=off"),
        (OLD, "NUM_CTX=8192"),
        (OLD, "NUM_GPU=99"),
    ]
    .map(|(release, assignments)| warnings(release, assignments));
    assert!(said.iter().all(|lines| lines.lines().count() == 1), "{said:?}");
    assert_snapshot!(said.concat(), @"
    vramguard: warning: OLLAMA_KV_CACHE_TYPE=q8_0 needs flash attention, which OLLAMA_FLASH_ATTENTION turns off; with it the cache stays f16
    vramguard: warning: OLLAMA_KV_CACHE_TYPE=q8_0 needs flash attention, which OLLAMA_FLASH_ATTENTION turns off; with it models fail to load
    vramguard: warning: without OLLAMA_FLASH_ATTENTION=1, OLLAMA_KV_CACHE_TYPE does nothing for llama3.1:8b
    vramguard: warning: OLLAMA_KV_CACHE_TYPE=q5_1 is not f16, q8_0 or q4_0; with it the cache stays f16
    vramguard: warning: OLLAMA_KV_CACHE_TYPE=q8 is not f16, q8_0 or q4_0; with it models fail to load
    vramguard: warning: Ollama ignores OLLAMA_CONTEXT_LENGTH=32k: it takes only digits
    vramguard: warning: Ollama ignores OLLAMA_GPU_OVERHEAD=1GiB: it takes only digits
    vramguard: warning: Ollama 0.33.0 places layers without regard to OLLAMA_GPU_OVERHEAD; LLAMA_ARG_FIT_TARGET does that job
    vramguard: warning: Ollama takes OLLAMA_FLASH_ATTENTION=off for on; 0 turns it off
    vramguard: warning: Ollama does not read OLLAMA_NUM_CTX; the server's OLLAMA_CONTEXT_LENGTH sets the context
    vramguard: warning: Ollama does not read OLLAMA_NUM_GPU; a Modelfile's num_gpu sets the layers
    ");
}

#[test]
fn what_works_gets_none() {
    for (release, assignments) in [
        (OLD, "FLASH_ATTENTION=1 KV_CACHE_TYPE=Q8_0 CONTEXT_LENGTH='8192' NUM_PARALLEL=0 NUM_CTX="),
        (OLD, "FLASH_ATTENTION=false KV_CACHE_TYPE=f16 GPU_OVERHEAD=1000"),
        (NEW, "KV_CACHE_TYPE=q5_1 GPU_OVERHEAD=0"),
    ] {
        assert_eq!(warnings(release, assignments), "", "{assignments}");
    }
}
