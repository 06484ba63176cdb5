//! What KoboldCpp adds to llama.cpp's memory, and which GPUs it uses.

use super::{check, machine, mib, release};
use crate::support::Sandbox;
use crate::support::gguf::{Gguf, Q8_0, Shape};

fn sized(sandbox: &Sandbox, name: &str, mib: u64) {
    std::fs::File::create(sandbox.path(name)).unwrap().set_len(mib << 20).unwrap();
}

#[test]
fn the_cache_matches_the_published_figures() {
    let sandbox = machine(&[]);
    let llama = [(8192, 1056), (32768, 4128)].map(|row| ("m.gguf", row));
    let qwen = [(4096, 51), (16384, 195), (131_072, 1539), (524_288, 6147)].map(|row| ("small.gguf", row));
    for (model, (context, published)) in llama.into_iter().chain(qwen) {
        let report = check(&sandbox, &format!("--vram 80G koboldcpp {model} --contextsize {context}"));
        assert_eq!(report["asked"]["gpus"][0]["kv_bytes"], (published as u64) << 20, "{model} at {context}");
    }
}

#[test]
fn the_cache_follows_the_flags_that_size_it() {
    let sandbox = machine(&[]);
    for (flags, expected) in [
        ("-c 8000", 1024),
        ("-c 8192 --enableguidance", 2 * 1056),
        ("-c 8192 --parallelrequests 4", 1056),
        ("-c 8192 --parallelrequests 4 --paralleltotalcontext 32768", 4128),
        ("-c 8192 --paralleltotalcontext 32768", 1056),
        ("-c 8192 --agent", 4128),
        ("-c 8192 --quantkv 1", 561),
        ("-c 8192 --quantkv q4_0", 297),
        ("-c 8192 --quantkv 3", 1056),
        ("-c 8192 --quantkv 1 --noflashattention", (561 + 1056) / 2),
        ("-c 8192 --lowvram", 0),
        ("-c 8192 --draftmodel small.gguf", 1056 + 99),
    ] {
        assert_eq!(mib(&sandbox, &format!("koboldcpp m.gguf {flags}"), "kv"), expected, "{flags}");
    }
}

#[test]
fn sliding_windows_are_small_by_default_only_from_1_114() {
    let sandbox = machine(&[]);
    Gguf::sliding_window().write(sandbox.path("g.gguf"));
    let kv = |version, flags| mib(&sandbox, &format!("{} g.gguf -c 8192 {flags}", release(&sandbox, version)), "kv");
    // 40 blocks with a window and 8 without, at 8 KiB a cell.
    let with_window_cells = |cells: u64| (40 * cells + 8 * 8448) / 128;
    assert_eq!([kv("1.113", ""), kv("1.114", "--noswa")], [with_window_cells(8448); 2]);
    assert_eq!([kv("1.113", "--useswa"), kv("1.114", "")], [with_window_cells(1024 + 512 + 256); 2]);
    assert_eq!(kv("1.114", "--swapadding 1024"), with_window_cells(1024 + 512 + 1280));
    assert_eq!(kv("1.114", "--parallelrequests 2"), with_window_cells(3 * 1024 + 512 + 256));
}

#[test]
fn side_models_are_charged_where_they_run() {
    let sandbox = machine(&[]);
    for (name, size) in [("sd.safetensors", 2000), ("xl.safetensors", 6600), ("flux.gguf", 12000), ("voice.bin", 500)] {
        sized(&sandbox, name, size);
    }
    let weights = |flags: &str| mib(&sandbox, &format!("koboldcpp m.gguf {flags}"), "weights");
    let alone = weights("");
    for (flags, added) in [
        ("--sdmodel sd.safetensors", 4352),
        ("--sdmodel xl.safetensors", 9216),
        ("--sdmodel xl.safetensors --sdquant", 6144),
        ("--sdmodel flux.gguf --sdquant", 12000 + 1536),
        ("--sdmodel flux.gguf --sdt5xxl voice.bin", 12000 + 1536),
        ("--sdmodel flux.gguf --sdt5xxl voice.bin --sdclipdevice main", 12500 + 1536),
        ("--sdmodel flux.gguf --sdvramlimit 3000", 3000),
        ("--sdmodel flux.gguf --sdmaingpu CPU", 0),
        ("--whispermodel voice.bin", 750),
        ("--whispermodel gone.bin --ignoremissing", 0),
        ("--ttsmodel voice.bin", 0),
        ("--ttsmodel voice.bin --ttsgpu", 1500),
        ("--musicllm sd.safetensors --musicdiffusion voice.bin", 2100 + 525 + 600),
        ("--musicllm sd.safetensors --musicdiffusion voice.bin --musiclowvram", 2100),
        ("--moecache 700", 700),
        ("--mmproj mmproj.gguf --mmprojcpu", 0),
    ] {
        assert_eq!(weights(flags) - alone, added, "{flags}");
    }
    assert!((790..830).contains(&(weights("--mmproj mmproj.gguf") - alone)));
    assert!((490..520).contains(&(weights("--draftmodel small.gguf") - alone)));
    assert_eq!(weights("--draftmodel small.gguf --draftgpulayers 0"), alone);
}

#[test]
fn an_embedding_model_computes_its_whole_context_at_once() {
    let sandbox = machine(&[]);
    let model = Gguf::dense("qwen3", Shape::of([28, 1024, 3072, 16, 8, 128, 151_669, 32768]), Q8_0);
    model.without("output.weight").set("pooling_type", 3).write(sandbox.path("e.gguf"));
    let weights = |flags: &str| mib(&sandbox, &format!("koboldcpp m.gguf {flags}"), "weights");
    let [in_ram, on_gpu, long] = ["", "--embeddingsgpu", "--embeddingsgpu --embeddingsmaxctx 32768"]
        .map(|flags| weights(&format!("--embeddingsmodel e.gguf {flags}")) - weights(""));
    assert!(0 < in_ram && in_ram < on_gpu && on_gpu >= 900 && long > on_gpu + 4096, "{in_ram} {on_gpu} {long}");
}

#[test]
fn a_projector_has_no_flash_attention_on_cuda_and_keeps_a_draft_model_out() {
    let sandbox = machine(&[]);
    let tool = release(&sandbox, "1.115");
    let figure = |flags, figure| mib(&sandbox, &format!("{tool} m.gguf --mmproj mmproj.gguf {flags}"), figure);
    // 16 heads' scores for 4096 patches.
    let added = |flags| figure(flags, "compute") - mib(&sandbox, &format!("{tool} m.gguf {flags}"), "compute");
    assert!(added("--usecuda") >= added("--usevulkan") + 1000);
    assert_eq!(figure("--draftmodel small.gguf", "weights"), figure("", "weights"));
}

#[test]
fn a_digit_replaces_the_visible_devices_unless_there_is_a_split() {
    let mut sandbox = machine(&["4060", "3090", "3060"]);
    let names = |sandbox: &Sandbox, flags: &str| {
        let report = check(sandbox, &format!("koboldcpp small.gguf {flags}"));
        let gpus = report["asked"]["gpus"].as_array().unwrap_or_else(|| panic!("{report}"));
        gpus.iter().map(|gpu| &gpu["name"].as_str().unwrap()[4..]).collect::<Vec<_>>().join(" ")
    };
    for (flags, expected) in [
        ("", "4060 3090 3060"),
        ("--usecuda 2 1", "3090"),
        ("--usecuda 1 --tensor_split 1 1", "4060 3090 3060"),
        ("--usevulkan 2 0", "3060 4060"),
        ("--device CUDA2,CUDA1", "3060 3090"),
        ("--gpulayers 0", ""),
    ] {
        assert_eq!(names(&sandbox, flags), expected, "{flags}");
    }
    sandbox.set("CUDA_VISIBLE_DEVICES", "2").set("GGML_VK_VISIBLE_DEVICES", "1");
    for (flags, expected) in [("--usecuda", "3060"), ("--usecuda 0", "4060"), ("--usevulkan 0", "3090")] {
        assert_eq!(names(&sandbox, flags), expected, "{flags}");
    }
}

#[test]
fn weights_on_the_cpu_need_real_ram_unless_they_are_mapped() {
    let sandbox = machine(&[]);
    let verdict = |flags| check(&sandbox, &format!("--vram 8G --ram 8G koboldcpp moe.gguf --usecpu {flags}"));
    assert_eq!(verdict("")["verdict"], "refused");
    assert_eq!(verdict("--usemmap")["verdict"], "fits");
    assert_eq!(verdict("--usemmap --usemlock")["verdict"], "refused");
}
