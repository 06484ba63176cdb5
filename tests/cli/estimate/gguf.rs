//! GGUF files in unusual states: reserved but not yet downloaded, or with shards in other places.

use std::fs::File;

use insta::assert_snapshot;
use vramguard::internals::parse_gguf;

use crate::support::Sandbox;
use crate::support::gguf::{Gguf, Q4_K, Shape, Type};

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
