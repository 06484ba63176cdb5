//! GGUF files in unusual states: reserved but not yet downloaded, or with shards in other places.

use std::fs::{self, File};

use insta::assert_snapshot;
use vramguard::internals::parse_gguf;

use crate::support::Sandbox;
use crate::support::gguf::{Gguf, Q4_K, Q8_0, Shape, Type};

#[test]
fn a_reserved_file_whose_header_has_not_arrived_is_damaged() {
    let (sandbox, model) = (Sandbox::new(), Gguf::llama_8b().key("tokenizer.ggml.tokens", vec!["word"; 10_000]));
    let path = sandbox.write("m.gguf", &model.header()[..50_000]);
    File::options().write(true).open(path).unwrap().set_len(model.size()).unwrap();
    let run = sandbox.run("check --vram 24G llama-server -m m.gguf");
    assert_eq!(run.status, Some(4));
    assert_snapshot!(run.stdout + &run.stderr, @"cannot check llama-server: m.gguf: the header has zeros where a name should be; the download looks incomplete");
}

#[test]
fn zeros_from_any_byte_on_are_refused_or_change_nothing() {
    let header = Gguf::dense("llama", Shape::of([1, 256, 256, 4, 4, 64, 256, 512]), Q4_K).header();
    let sizes = |bytes: &[u8]| {
        parse_gguf(bytes).ok().map(|model| model.tensors.iter().map(|tensor| tensor.bytes).collect::<Vec<_>>())
    };
    let whole = sizes(&header).unwrap();
    for arrived in 0..header.len() {
        let mut file = header[..arrived].to_vec();
        file.resize(2 * header.len(), 0);
        assert!(sizes(&file).is_none_or(|sizes| sizes == whole), "{arrived}");
    }
}

#[test]
fn a_type_id_that_forks_use_otherwise_is_sized_by_the_file() {
    for (kind, bytes) in [(Type(42, 64, 18), 18 << 14), (Type(42, 128, 34), 17 << 14), (Type(43, 1, 1), 1 << 20)] {
        let file = Gguf::qwen_half_b().tensor("one", &[1024, 1024], kind).tensor("last", &[1024, 1024], kind);
        let model = parse_gguf(&file.header()).unwrap();
        assert_eq!(["one", "last"].map(|name| model.tensor(name).unwrap().bytes), [bytes; 2]);
    }
}

#[test]
fn further_shards_may_lie_anywhere() {
    const TABLE: &str = "per_layer_token_embd.weight";
    let mut sandbox = Sandbox::new();
    let check = |sandbox: &Sandbox, model: &str| {
        let mut report = sandbox.run(&format!("check --format json --vram 24G llama-server -c 4096 -m {model}")).json();
        assert_eq!(report["verdict"], "fits", "{report}");
        (report["asked"]["gpus"][0]["weights_bytes"].take(), report["asked"]["mapped_bytes"].take())
    };
    Gguf::llama_8b().tensor(TABLE, &[256, 1 << 20], Q4_K).write(sandbox.path("whole.gguf"));
    let whole = check(&sandbox, "whole.gguf");
    assert!(whole.0.is_u64() && whole.1.as_u64() > Some(144 << 20));

    Gguf::new("llama").tensor(TABLE, &[256, 1 << 20], Q4_K).write(sandbox.path("disk/table.gguf"));
    Gguf::llama_8b().tensor(TABLE, &[256, 1 << 20], Q8_0).write_shards(sandbox.path("m"), 3);
    let moved = "disk/m-00002-of-00003.gguf";
    fs::rename(sandbox.path("m-00002-of-00003.gguf"), sandbox.path(moved)).unwrap();
    assert_eq!(check(&sandbox, &format!("m-00001-of-00003.gguf --shard {moved} --ple disk/table.gguf")), whole);
    sandbox.set("LLAMA_ARG_SHARD", format!("disk/table.gguf,{moved}"));
    assert_eq!(check(&sandbox, "m-00001-of-00003.gguf"), whole);

    for (numbered, name) in [("m-00001-of-00003.gguf", "a"), (moved, "b"), ("m-00003-of-00003.gguf", "c")] {
        fs::rename(sandbox.path(numbered), sandbox.path(name)).unwrap();
    }
    assert_eq!(check(sandbox.set("LLAMA_ARG_SHARD", "b,c"), "a").0, whole.0);
}
