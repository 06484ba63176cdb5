//! The GGUF reader and the llama.cpp estimate. Expected sizes are those that llama.cpp logs for the same shapes.

mod architectures;
mod gguf;

use std::fs;
use std::rc::Rc;

use insta::assert_snapshot;
use vramguard::internals::{
    CacheType, CacheTypes, Flash, GIB, Gpu, GpuUse, Load, MAX_BATCH, MAX_CONTEXT, MAX_SLOTS, MIB, Override, Settings,
    Spread, Tensors, Usage, Workload, parse_gguf,
};

use crate::support::Sandbox;
use crate::support::gguf::{F16, Gguf, Q4_K, Shape, Type, Value};

fn load(file: &Gguf, build: u32, gpus: usize) -> Load {
    let card = Gpu { free: 24 * GIB, capability: Some(86), multiprocessors: Some(82), ..Gpu::default() };
    Load::new(build, Rc::new(parse_gguf(&file.header()).unwrap()), vec![card; gpus])
}

fn offloaded(context: u64) -> Settings {
    Settings { context, gpu_layers: u32::MAX, slots: 4, ..Settings::default() }
}

fn on_one_gpu(file: &Gguf, settings: &Settings) -> GpuUse {
    load(file, 7880, 1).prepare().usage(settings).gpus[0]
}

fn mib(bytes: u64) -> u64 {
    (bytes + MIB / 2) / MIB
}

fn check(sandbox: &Sandbox, model: &str) -> serde_json::Value {
    sandbox.run(&format!("check --format json --vram 24G llama-server -m {model} -c 8192 -ngl 99")).json()
}

#[test]
fn the_estimate_covers_what_the_engine_was_measured_to_allocate() {
    let shapes = [
        ("llama-3.1-8b-Q4_K_M", Gguf::llama_8b()),
        ("llama-3.3-70b-Q4_K_M", Gguf::llama_70b()),
        ("qwen2.5-0.5b-Q8_0", Gguf::qwen_half_b()),
        ("gemma-3-12b-Q4_K_M", Gguf::sliding_window()),
        ("qwen3-30b-a3b-Q4_K_M", Gguf::moe()),
    ];
    let commands = [
        ("-ngl 99 -c 32768", offloaded(32768)),
        ("-ngl 99 -c 16384 -fa off", Settings { flash: Flash::Off, ..offloaded(16384) }),
        ("-ngl 12 -c 4096", Settings { gpu_layers: 12, ..offloaded(4096) }),
        (
            "-ngl 99 -c 32768 -ctk q8_0 -ctv q8_0",
            Settings { cache: CacheTypes::both(CacheType::Q8_0), ..offloaded(32768) },
        ),
    ];
    let rows = include_str!("../lab/measured.jsonl").lines().map(|line| serde_json::from_str(line).unwrap());
    let rows: Vec<serde_json::Value> = rows.collect();
    for (name, file) in &shapes {
        for (flags, settings) in &commands {
            let row = rows.iter().find(|row| row["model"] == *name && row["flags"] == *flags && row["build"] == 7880);
            let (row, used) = (row.unwrap(), on_one_gpu(file, settings));
            let off =
                |kind: &str, bytes: u64| row["buffers"]["CUDA0"][kind].as_f64().unwrap() - bytes as f64 / MIB as f64;
            // These files lack the lab's extra norms and biases.
            assert!(off("model", used.weights).abs() < 2.0 && off("KV", used.cache).abs() < 0.1, "{name} {flags}");
            let peak = row["full_context_mib"][0].as_u64().unwrap();
            let total = mib(used.weights + used.cache + used.compute);
            assert!((peak..peak + 256).contains(&total), "{name} {flags}: {total} for {peak}");
        }
    }
}

#[test]
fn the_output_layer_goes_to_the_gpu_first_only_in_newer_builds() {
    let weights = |build| {
        let usage = load(&Gguf::llama_8b(), build, 1).prepare().usage(&Settings { gpu_layers: 32, ..offloaded(4096) });
        (mib(usage.gpus[0].weights), mib(usage.gpus[0].cache), mib(usage.ram.mapped))
    };
    assert_eq!(weights(6800), (3993, 512, 693));
    assert_eq!(weights(7880), (4271, 496, 414));
}

#[test]
fn windows_and_slots_set_the_cells() {
    // 8 blocks see everything and 40 a window of 1024, each with 8 KiB a cell.
    let cache = |unified, slots, full_windows| {
        let load = Load { unified, full_windows, ..load(&Gguf::sliding_window(), 9222, 1) };
        load.prepare().usage(&Settings { slots, ..offloaded(10000) }).gpus[0].cache / 8192
    };
    assert_eq!(cache(false, 3, false), 3 * (8 * 3584 + 40 * 1536));
    assert_eq!(cache(true, 3, false), 8 * 10240 + 40 * 3584);
    assert_eq!(cache(true, 4, false), 8 * 10240 + 40 * 4608);
    assert_eq!(cache(true, 4, true), 48 * 10240);
}

#[test]
fn a_recurrent_state_grows_with_slots_and_not_with_context() {
    let cache = |context, slots| on_one_gpu(&Gguf::hybrid(), &Settings { slots, ..offloaded(context) }).cache;
    assert_eq!(cache(4096, 2) - cache(4096, 1), 36 * 4 * (3 * 8192 + 128 * 4096));
    assert_eq!(cache(8192, 1) - cache(4096, 1), 12 * 4096 * 2048);
}

#[test]
fn latent_attention_stores_values_only_in_older_builds() {
    let file = Gguf::dense("deepseek2", Shape::of([27, 2048, 10240, 16, 1, 128, 102_400, 163_840]), Q4_K)
        .set("attention.key_length", 576)
        .set("attention.value_length", 512)
        .set("attention.key_length_mla", 192)
        .set("attention.value_length_mla", 128);
    let cell = |build| load(&file, build, 1).prepare().usage(&offloaded(4096)).gpus[0].cache / (27 * 4096 * 2);
    assert_eq!((cell(7423), cell(7880)), (576 + 512, 576));
}

#[test]
fn a_split_moves_whole_layers_with_their_caches() {
    let settings = Settings { gpu_layers: 7, split: Some(vec![3.0, 1.0]), ..offloaded(4096) };
    let Usage { gpus, .. } = load(&Gguf::llama_8b(), 7880, 2).prepare().usage(&settings);
    assert_eq!((mib(gpus[0].cache), gpus[1].cache, mib(gpus[1].weights)), (6 * 16, 0, 411));
}

#[test]
fn the_first_override_that_matches_a_tensor_wins() {
    let weights = |order: [usize; 2]| {
        let rules = [(Tensors::Experts(10), Some(0)), (Tensors::Experts(u32::MAX), None)];
        let overrides = order.map(|index| Override { tensors: rules[index].0.clone(), gpu: rules[index].1 }).into();
        Load { overrides, ..load(&Gguf::moe(), 7880, 1) }.prepare().usage(&offloaded(4096)).gpus[0].weights
    };
    let without = |cpu_experts| on_one_gpu(&Gguf::moe(), &Settings { cpu_experts, ..offloaded(4096) }).weights;
    assert_eq!(weights([1, 0]), without(48));
    assert_eq!(weights([0, 1]), without(48) + without(0) - without(10));
}

#[test]
fn a_card_without_integer_kernels_unpacks_a_whole_matrix() {
    let compute = |capability| {
        let mut load = load(&Gguf::llama_70b(), 7880, 1);
        load.gpus[0].capability = Some(capability);
        load.prepare().usage(&offloaded(4096)).gpus[0].compute
    };
    let matrix = 8192 * 28672;
    assert!(compute(75) > compute(86) + 2 * matrix - 32 * MIB && compute(61) > compute(86) + 4 * matrix - 32 * MIB);
}

/// The ladder searches by halving, which finds the longest context only if a longer one never needs less.
#[test]
fn a_longer_context_never_needs_less() {
    for file in [Gguf::llama_8b(), Gguf::qwen_half_b(), Gguf::sliding_window(), Gguf::moe(), Gguf::hybrid()] {
        for (gpus, gpu_layers, flash) in [(1, 99, Flash::On), (2, 99, Flash::Off), (2, 20, Flash::On)] {
            let prepared = load(&file, 7880, gpus).prepare();
            let need =
                |step: u64| prepared.usage(&Settings { gpu_layers, flash, ..offloaded(step * 512) }).gpus[0].itemised();
            assert!((1..=256).map(need).is_sorted());
        }
    }
}

#[test]
fn no_header_that_is_accepted_overflows_the_estimate() {
    const KEYS: &str = "embedding_length expert_used_count attention.head_count attention.head_count_kv \
        attention.key_length attention.value_length attention.sliding_window attention.sliding_window_pattern \
        attention.shared_kv_layers nextn_predict_layers full_attention_interval ssm.conv_kernel ssm.state_size \
        ssm.inner_size ssm.group_count kda.head_dim wkv.head_size shortconv.l_cache attention.indexer.key_length \
        attention.compress_ratios hyper_connection.count vision.embedding_length \
        vision.image_size vision.patch_size vision.attention.head_count";
    let architectures =
        "llama gemma3 gemma4 qwen3next kimi-linear rwkv7 lfm2 bert novel deepseek4 qwen4exp inkling2 minimax-m3";
    let architectures: Vec<_> = architectures.split(' ').collect();
    let mut rng = fastrand::Rng::with_seed(6);
    for round in 0..300 {
        let mut extreme = || [1, 3, 1 << 24, 1 << 24][rng.usize(..4)];
        let architecture = architectures[round % architectures.len()];
        let mut file = Gguf::dense(architecture, Shape::of([6, 256, 256, 4, 4, 64, 256, u32::MAX]), Q4_K);
        for key in KEYS.split_whitespace() {
            let number = extreme();
            file = file.set(key, if number == 3 && key != "embedding_length" { 0 } else { number });
        }
        for name in ["token_embd", "blk.0.ffn_down_exps", "blk.1.ffn_down", "per_layer_token_embd", "v.blk.0.ffn_up"] {
            let rows = extreme();
            file = file.tensor(&format!("{name}.weight"), &[if rows > 3 { 1 << 18 } else { u32::MAX }, rows], F16);
        }
        let spread = [Spread::Layers, Spread::Rows, Spread::Tensors][rng.usize(..3)];
        let load = Load { spread, unified: rng.bool(), ..load(&file, rng.u32(5000..10000), 2) };
        let settings = Settings {
            slots: [1, MAX_SLOTS][rng.usize(..2)],
            batch: [1, MAX_BATCH][rng.usize(..2)],
            flash: [Flash::Off, Flash::On][rng.usize(..2)],
            ..offloaded([1, MAX_CONTEXT][rng.usize(..2)])
        };
        let usage = load.prepare().usage(&settings);
        // An overflow panics in this build, and a NaN would come out as nothing.
        assert!(usage.gpus[0].weights > 0 && usage.gpus[0].compute > 0 && usage.ram.resident > 0, "round {round}");
    }
}

#[test]
fn shards_and_a_bare_header_give_the_estimate_of_the_whole_file() {
    let sandbox = Sandbox::new();
    Gguf::llama_8b().write(sandbox.path("whole.gguf"));
    Gguf::llama_8b().write_shards(sandbox.path("part"), 5);
    let sizes = |model: &str| {
        let gpu = &check(&sandbox, model)["asked"]["gpus"][0];
        ["weights_bytes", "kv_bytes", "compute_bytes", "rule_bytes"].map(|part| mib(gpu[part].as_u64().unwrap()))
    };
    assert_eq!(sizes("part-00001-of-00005.gguf"), sizes("whole.gguf"));
    fs::write(sandbox.path("sample.gguf"), include_bytes!("../../samples/llama-3.1-8b-Q4_K_M.gguf")).unwrap();
    assert_eq!(sizes("sample.gguf"), sizes("whole.gguf"));
}

#[test]
fn a_tensor_of_an_unknown_type_reaches_to_the_next() {
    let file = |kind| Gguf::llama_8b().tensor("blk.0.ffn_up.weight", &[4096, 14336], kind).tensor("last", &[32], F16);
    let weights = |kind| on_one_gpu(&file(kind), &offloaded(4096)).weights;
    assert_eq!(weights(Type(137, 256, 144)), weights(Q4_K));
}

#[test]
fn a_long_tokenizer_is_stepped_over_whatever_its_tokens_hold() {
    let odd = ["", "\0", "\u{1}\0\0\0\0\0\0\0", &"long".repeat(20_000), "word"];
    let tokens: Vec<&str> = (0..60_000).map(|i| if i % 997 < 4 { odd[i % 997] } else { odd[4] }).collect();
    let file = Gguf::llama_8b().key("a.tokens", tokens);
    assert_eq!(on_one_gpu(&file, &offloaded(4096)).weights, on_one_gpu(&Gguf::llama_8b(), &offloaded(4096)).weights);
}

#[test]
fn a_header_cut_anywhere_is_refused() {
    let header = Gguf::dense("llama", Shape::of([1, 256, 256, 4, 4, 64, 256, 512]), Q4_K).header();
    assert!(parse_gguf(&header).is_ok());
    assert!((0..header.len()).all(|length| parse_gguf(&header[..length]).is_err()));
}

#[test]
fn a_bad_file_is_unknown_and_its_fault_is_named() {
    let model = Gguf::llama_8b;
    let patched = |at: usize, bytes: &[u8]| {
        let mut header = model().header();
        header[at..at + bytes.len()].copy_from_slice(bytes);
        header
    };
    let array = |kind: u32, count: u64| Value(9, [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat());
    let files = [
        Vec::new(),
        b"version https://git-lfs.github.com/spec/v1\n".into(),
        patched(4, &[0, 0, 0, 3]),
        patched(4, &[9]),
        patched(8, &[255; 8]),
        patched(16, &[255; 8]),
        patched(24, &[255; 8]),
        model().header()[..1000].into(),
        model().key("a", array(8, 1 << 40)).header(),
        model().key("a", array(9, 1)).header(),
        model().key("a", Value(8, u64::MAX.to_le_bytes().into())).header(),
        model().key("a", Value(99, Vec::new())).header(),
        model().key("general.alignment", 0).header(),
        model().key("split.count", 3).header(),
        model().key("split.count", 100_000).header(),
        model().set("block_count", 5000).header(),
        model().set("attention.head_count", u32::MAX).header(),
        model().without("llama.embedding_length").header(),
        model().tensor("huge\u{1b}[2J", &[u32::MAX, u32::MAX], Type(0, u64::MAX, 1)).header(),
    ];
    let sandbox = Sandbox::new();
    let told = files.map(|bytes| {
        sandbox.write("m.gguf", bytes);
        let run = sandbox.run("check --vram 24G llama-server -m m.gguf");
        assert_eq!(run.status, Some(4), "{run}");
        run.stdout + &run.stderr
    });
    assert_snapshot!(told.concat(), @r"
    cannot check llama-server: m.gguf: not a GGUF file
    cannot check llama-server: m.gguf: not a GGUF file
    cannot check llama-server: m.gguf: a big-endian GGUF file is not supported
    cannot check llama-server: m.gguf: GGUF version 9 is not supported
    cannot check llama-server: m.gguf: 18446744073709551615 tensors are above the limit of 65536
    cannot check llama-server: m.gguf: 18446744073709551615 metadata keys are above the limit of 2048
    cannot check llama-server: m.gguf: a name of 18446744073709551615 bytes is above the limit of 1024
    cannot check llama-server: m.gguf: the file ends inside its header
    cannot check llama-server: m.gguf: an array of 1099511627776 items is above the limit of 16777216
    cannot check llama-server: m.gguf: the metadata has an array of arrays, which no engine reads
    cannot check llama-server: m.gguf: the header is larger than the limit of 256 MiB
    cannot check llama-server: m.gguf: the metadata has a value of unknown type 99
    cannot check llama-server: m.gguf: 0 is not a valid alignment
    cannot check llama-server: m.gguf: one of 3 shards; name the first, which ends in -00001-of-00003.gguf
    cannot check llama-server: m.gguf: 100000 shards are above the limit of 8192
    cannot check llama-server: m.gguf: 5000 blocks are above the limit of 4096
    cannot check llama-server: m.gguf: llama.attention.head_count is 4294967295, above the limit of 16777216
    cannot check llama-server: m.gguf: the header has no llama.embedding_length
    cannot check llama-server: m.gguf: tensor huge\u{1b}[2J lies beyond the limit of 65536.0 GiB
    ");
}

#[test]
fn an_unknown_architecture_gets_a_full_cache_and_is_called_rough() {
    let file = Gguf::dense("novel", Shape::of([32, 4096, 14336, 32, 8, 128, 128_256, 131_072]), Q4_K)
        .set("attention.sliding_window", 1024);
    assert_eq!(load(&file, 7880, 1).rough().unwrap(), "the architecture novel is new to vramguard");
    assert_eq!(on_one_gpu(&file, &offloaded(8192)).cache, GIB);
}
