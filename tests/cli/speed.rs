//! The speed model against llama.cpp figures that people published. `docs/speed.md` quotes this test's table.

use std::collections::BTreeMap;
use std::rc::Rc;

use insta::assert_snapshot;
use serde::Deserialize;
use vramguard::internals::{CacheType, CacheTypes, GIB, Gpu, Load, Settings, SpeedModel, Usage, Workload, parse_gguf};

use crate::support::Sandbox;
use crate::support::gguf::{F16, Gguf, Q4_K, Q8_0, Shape};

#[derive(Deserialize)]
struct Row {
    /// Rows from one machine and model.
    series: String,
    model: String,
    file_gib: f64,
    gpu_gb_s: f64,
    ram_gb_s: Option<f64>,
    backend: String,
    ngl: Option<u32>,
    n_cpu_moe: Option<u32>,
    kv: Option<String>,
    depth: f64,
    /// Generated tokens a second.
    tg: f64,
}

/// Three blocks in four are recurrent, with larger matrices than attention's.
fn qwen35(architecture: &str, shape: Shape, value_heads: u32) -> Gguf {
    let file = Gguf::dense(architecture, shape, Q4_K)
        .set("full_attention_interval", 4)
        .set("ssm.conv_kernel", 4)
        .set("ssm.state_size", 128)
        .set("ssm.group_count", 16)
        .set("ssm.time_step_rank", value_heads)
        .set("ssm.inner_size", 128 * value_heads);
    with_more(file, shape, "attn_gate", |block| 128 * value_heads + if block % 4 == 3 { 0 } else { 2048 })
}

/// With one more matrix in each block.
fn with_more(file: Gguf, shape: Shape, name: &str, rows: impl Fn(u32) -> u32) -> Gguf {
    let add = |file: Gguf, i| file.tensor(&format!("blk.{i}.{name}.weight"), &[shape.embedding, rows(i)], Q4_K);
    (0..shape.blocks).fold(file, add)
}

/// Its experts have 4 bits, and all else 8.
fn gpt_oss(blocks: u32, experts: u32) -> Gguf {
    let shape = Shape::of([blocks, 2880, 2880, 64, 8, 64, 201_088, 131_072]);
    let file = Gguf::dense("gpt-oss", shape, Q8_0).experts(experts, 4, 2880).set("attention.sliding_window", 128);
    let names = (0..blocks).flat_map(|i| ["gate", "up", "down"].map(|part| format!("blk.{i}.ffn_{part}_exps.weight")));
    names.fold(file, |file, name| file.tensor(&name, &[2816, 2880, experts], Q4_K))
}

fn shape_of(model: &str) -> Gguf {
    let dense = |architecture, shape| Gguf::dense(architecture, Shape::of(shape), Q4_K);
    match model {
        "Llama 2 7B" => dense("llama", [32, 4096, 11008, 32, 32, 128, 32000, 4096]),
        "Mistral 7B" => dense("llama", [32, 4096, 14336, 32, 8, 128, 32768, 32768]),
        "Qwen2.5 7B" => dense("qwen2", [28, 3584, 18944, 28, 4, 128, 152_064, 32768]),
        "Qwen3 8B" => Gguf::dense("qwen3", Shape::of([36, 4096, 12288, 32, 8, 128, 151_936, 40960]), F16),
        "Qwen3 14B" => Gguf::qwen_14b(),
        "Qwen3-30B-A3B" => Gguf::moe(),
        "gpt-oss-20b" => gpt_oss(24, 32),
        "gpt-oss-120b" => gpt_oss(36, 128),
        "Qwen3.5 27B" | "Qwen3.8 27B" => {
            qwen35("qwen35", Shape::of([64, 5120, 17408, 24, 4, 256, 248_320, 262_144]), 48)
        }
        "Qwen3.5-35B-A3B" | "Qwen3.6-35B-A3B" => {
            let shape = Shape::of([40, 2048, 512, 16, 2, 256, 248_320, 262_144]);
            with_more(qwen35("qwen35moe", shape, 32).experts(256, 8, 512), shape, "ffn_up_shexp", |_| 3 * 512)
        }
        "Gemma 4 26B-A4B" => {
            let shape = Shape::of([30, 2816, 2112, 16, 8, 256, 262_144, 262_144]);
            let file = Gguf::dense("gemma3", shape, Q4_K).experts(128, 8, 704).without("output.weight");
            with_more(file.set("attention.sliding_window", 1024), shape, "ffn_up_shexp", |_| 3 * 2112)
        }
        other => panic!("no shape for {other}"),
    }
}

struct Case {
    row: Row,
    usage: Usage,
    gpu: Gpu,
}

impl Case {
    /// The shape's weights are scaled to the size of the row's file, and its cache to the row's depth.
    fn of(row: Row, file: &Gguf) -> Self {
        let bandwidth = Some((row.gpu_gb_s * 1e9) as u64);
        let gpu = Gpu { free: 80 * GIB, capability: Some(86), bandwidth, ..Gpu::default() };
        let model = Rc::new(parse_gguf(&file.header()).unwrap());
        let scale = row.file_gib * GIB as f64 / model.file_bytes as f64;
        let load = Load::new(11669, model, vec![gpu.clone()]).prepare();
        let settings = Settings {
            gpu_layers: row.ngl.unwrap_or(u32::MAX),
            cpu_experts: row.n_cpu_moe.unwrap_or(0),
            cache: CacheTypes::both(row.kv.as_deref().map_or(CacheType::F16, |name| CacheType::named(name).unwrap())),
            ..Settings::default()
        };
        // A quarter of the context counts as filled.
        let at = |depth: u64| load.usage(&Settings { context: 4 * depth, ..settings.clone() });
        let (mut usage, half, deep) = (at(64), at(4096), at(8192));
        let devices = [
            (&mut usage.gpus[0].per_token, half.gpus[0].per_token, deep.gpus[0].per_token),
            (&mut usage.ram.per_token, half.ram.per_token, deep.ram.per_token),
        ];
        for (reads, half, deep) in devices {
            reads.weights = (reads.weights as f64 * scale) as u64;
            if row.depth > 0.0 {
                reads.cache = deep.cache + ((deep.cache - half.cache) as f64 * (row.depth - 8192.0) / 4096.0) as u64;
            }
        }
        Self { row, usage, gpu }
    }

    /// The prediction over the published figure.
    fn ratio(&self, model: SpeedModel) -> f64 {
        let ram = self.row.ram_gb_s.map(|gb| (gb * 1e9) as u64);
        1.0 / model.seconds(&self.usage, std::slice::from_ref(&self.gpu), ram) / self.row.tg
    }

    fn kind(&self) -> &'static str {
        match &self.row {
            Row { backend, .. } if backend != "CUDA" => "AMD and Apple",
            Row { depth, .. } if *depth > 0.0 => "NVIDIA, deep in a context",
            Row { n_cpu_moe: Some(1..), .. } => "NVIDIA, experts in RAM",
            _ if self.usage.ram.per_token.weights > 0 => "NVIDIA, layers in RAM",
            _ => "NVIDIA, all on the GPU",
        }
    }
}

fn cases() -> Vec<Case> {
    let mut shapes = BTreeMap::new();
    let rows =
        include_str!("../fixtures/speed/published.jsonl").lines().map(|line| serde_json::from_str(line).unwrap());
    let case = |row: Row| {
        let file = shapes.entry(row.model.clone()).or_insert_with(|| shape_of(&row.model));
        Case::of(row, file)
    };
    rows.map(case).collect()
}

/// The constants with the least sum of absolute log errors, found by ever smaller steps from a neutral start.
fn fit(cases: &[&Case]) -> SpeedModel {
    let model = |[gpu_efficiency, ram_efficiency, dense_layer, expert_layer]: [f64; 4]| SpeedModel {
        gpu_efficiency,
        ram_efficiency,
        dense_layer,
        expert_layer,
    };
    let error = |values| cases.iter().map(|case| case.ratio(model(values)).ln().abs()).sum::<f64>();
    let mut best = [0.5, 0.5, 1e-4, 1e-4];
    for step in [1.5, 1.2, 1.05, 1.01] {
        loop {
            // Each constant goes down a step, stays or goes up one. Moving one at a time would stall in a valley.
            let neighbour =
                |code: i32| std::array::from_fn(|i| best[i] * f64::powi(step, code / 3_i32.pow(i as u32) % 3 - 1));
            let bar = error(best) - 1e-3;
            let Some(better) = (0..81).map(neighbour).find(|&values| error(values) < bar) else { break };
            best = better;
        }
    }
    model(best)
}

fn median(mut errors: Vec<f64>) -> f64 {
    errors.sort_by(f64::total_cmp);
    (errors[(errors.len() - 1) / 2] + errors[errors.len() / 2]) / 2.0
}

#[test]
fn each_series_is_predicted_by_constants_fitted_without_it() {
    let cases = cases();
    let on_nvidia = |case: &&Case| case.row.backend == "CUDA";
    let (mut fits, mut errors) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for case in &cases {
        let others =
            || cases.iter().filter(on_nvidia).filter(|other| other.row.series != case.row.series).collect::<Vec<_>>();
        let model = *fits.entry(&case.row.series).or_insert_with(|| fit(&others()));
        for kind in [case.kind()].into_iter().chain(on_nvidia(&case).then_some("NVIDIA, all rows")) {
            errors.entry(kind).or_default().push((case.ratio(model) - 1.0).abs());
        }
    }
    assert!(median(errors["NVIDIA, all rows"].clone()) <= 0.2);
    let line = |(kind, errors): (_, Vec<f64>)| {
        let (rows, worst) = (errors.len(), errors.iter().copied().fold(0.0, f64::max));
        format!("{kind}: {rows} rows, median {:.0}%, worst {:.0}%\n", 100.0 * median(errors), 100.0 * worst)
    };
    assert_snapshot!(errors.into_iter().map(line).collect::<String>(), @"
    AMD and Apple: 12 rows, median 27%, worst 62%
    NVIDIA, all on the GPU: 14 rows, median 10%, worst 40%
    NVIDIA, all rows: 51 rows, median 15%, worst 71%
    NVIDIA, deep in a context: 6 rows, median 33%, worst 49%
    NVIDIA, experts in RAM: 15 rows, median 19%, worst 54%
    NVIDIA, layers in RAM: 16 rows, median 29%, worst 71%
    ");

    let all: Vec<_> = cases.iter().filter(on_nvidia).collect();
    let fitted = fit(&all);
    let differs = all.iter().map(|case| (case.ratio(SpeedModel::FITTED) / case.ratio(fitted) - 1.0).abs());
    assert!(differs.fold(0.0, f64::max) < 0.03, "the constants in use are not those that the rows give: {fitted:?}");
}

fn speed(sandbox: &Sandbox, options: &str, flags: &str) -> Option<f64> {
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    let run = sandbox.run(&format!("check --format json {options} llama-server -m m.gguf -c 4096 {flags}"));
    run.json()["planned"].as_object().unwrap()["tokens_per_second"].as_f64()
}

#[test]
fn no_speed_is_given_where_it_cannot_be_known() {
    let sandbox = Sandbox::new();
    Gguf::qwen_half_b().write(sandbox.path("draft.gguf"));
    assert!(speed(&sandbox, "--gpu 3090", "").is_some_and(|tokens| (110.0..160.0).contains(&tokens)));
    for (options, flags) in [
        ("--vram 24G", ""),
        ("--gpu 3090", "-md draft.gguf"),
        ("--gpu 3090", "--embeddings"),
        ("--gpu 3090", "-dev none"),
        ("--gpu 2x3090", "-sm tensor"),
    ] {
        assert_eq!(speed(&sandbox, options, flags), None, "{options} {flags}");
    }
    assert_eq!(speed(&Sandbox::with_cards(&["3090"]), "", ""), speed(&sandbox, "--gpu 3090", ""));
}

#[cfg(target_os = "linux")]
#[test]
fn the_speed_of_ram_comes_from_the_firmwares_list_of_modules() {
    let mut sandbox = Sandbox::with_cards(&["3090"]);
    let root = sandbox.path("root");
    sandbox.set("VRAMGUARD_SYSTEM_ROOT", root);
    // Modules of DDR5-6000 in a board with four slots and two channels.
    for (filled, gb_per_second) in [(1, 48), (2, 96), (4, 96)] {
        let slot = |slot| {
            let module = ["SIZE=17179869184", "DATA_WIDTH=64", "CONFIGURED_SPEED_MTS=6000"];
            let fields = ["LOCATOR=DIMM"].into_iter().chain(module.into_iter().filter(move |_| slot < filled));
            fields.map(move |field| format!("E:MEMORY_DEVICE_{slot}_{field}\n"))
        };
        sandbox.write("root/run/udev/data/+dmi:id", (0..4).flat_map(slot).collect::<String>());
        let stated = speed(&sandbox, &format!("--ram-speed {gb_per_second}"), "-ngl 10");
        assert_eq!(speed(&sandbox, "", "-ngl 10").unwrap(), stated.unwrap(), "{filled} modules");
    }
}
