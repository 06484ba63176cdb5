//! `lms load`, against a stand-in that lists models as the real one's source says it does.

use std::fs;

use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::support::Sandbox;
use crate::support::gguf::Gguf;

const LLAMA: &str = "meta/Llama-3.1-8B-GGUF/llama-Q4_K_M.gguf";
const SAVED: &str = ".lmstudio/.internal/user-concrete-model-default-config";

fn entry(key: &str, path: &str) -> Value {
    json!({"type": "llm", "modelKey": key, "format": "gguf", "path": path, "deviceIdentifier": null})
}

/// It records each listing in `listings`, and prints any other command.
fn studio(cards: &[&str], models: &[Value]) -> Sandbox {
    let sandbox = Sandbox::with_cards(cards);
    let body = r#"case "$*" in
        "ls --json") echo "[INFO] Waking up" >&2; echo >> listings; cat models.json;;
        "ls --variants --json") echo >> listings; cat variants.json;;
        *) echo "ran $*";;
    esac"#;
    sandbox.script("bin/lms", body);
    sandbox.write("models.json", json!([&[entry("llama-3.1-8b", LLAMA)], models].concat()).to_string());
    Gguf::llama_8b().write(sandbox.path(".lmstudio/models").join(LLAMA));
    sandbox
}

fn check(sandbox: &Sandbox, args: &str) -> Value {
    sandbox.run(&format!("check --format json lms load {args}")).json()
}

fn listings(sandbox: &Sandbox) -> usize {
    fs::read(sandbox.path("listings")).unwrap_or_default().len()
}

#[test]
fn the_context_is_shortened_and_a_command_that_fits_is_left_alone() {
    let sandbox = studio(&["4060"], &[]);
    assert_snapshot!(sandbox.run("lms load llama-3.1-8b -c65536 --gpu max --ttl 60"), @"
    exit 0
    --- stderr
    vramguard: needs 13.3 GiB (4.6 GiB file × 1.15 + 8.0 GiB KV cache); RTX 4060 has 7.7 GiB free
    vramguard:   context  65536 → 19456    --context-length 19456
    vramguard: now needs 7.6 GiB, all 33 layers on the GPU
    vramguard: hint: an 8-bit KV cache takes half the room; only the app's settings for the model can ask for it
    vramguard: note: the estimate is rough: LM Studio's engine is closed, and is taken to be llama.cpp
    vramguard: hint: with `--margin exact` context would be 23552, not 19456
    vramguard: hint: with `--min-ctx 32768` context would stay 65536, with 2.1 GiB of weights in RAM, at about 7 tokens/s
    --- stdout
    ran load llama-3.1-8b --context-length 19456 --gpu max --ttl 60
    ");
    assert_eq!(sandbox.run("lms load llama -c 8192").stdout, "ran load llama -c 8192\n");
}

#[test]
fn flags_are_read_as_commander_reads_them() {
    let sandbox = studio(&["4060"], &[]);
    for (args, written) in [
        ("-yc 65536", "-y --context-length 19456"),
        ("-yc65536", "-y --context-length 19456"),
        ("-yc 4096", "-yc 4096"),
        ("--identifier -a --context-length=1e5", "--identifier -a --context-length 19456"),
    ] {
        assert_eq!(sandbox.run(&format!("lms load llama {args}")).stdout, format!("ran load llama {written}\n"));
    }
    assert_eq!(check(&sandbox, "-c 8192 -- llama")["asked"]["context"], 8192);
    for args in ["--context 65536", "-c=65536", "-c 65_536", "-cy", "-yx", "--yes=1", "-c"] {
        assert_eq!(check(&sandbox, &format!("llama {args}"))["verdict"], "unknown", "{args}");
    }
}

#[test]
fn layers_are_written_as_a_ratio_that_reads_back_as_no_more() {
    let sandbox = studio(&["4060"], &[]);
    for (vram, gpu) in [("3G", ""), ("4G", "--gpu=MAX"), ("5G", "--gpu 0.95")] {
        let judge = |args: &str| sandbox.run(&format!("check --format json --vram {vram} {args}")).json();
        let report = judge(&format!("lms load llama {gpu}"));
        let command: Vec<_> = report["command"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect();
        let layers = report["planned"]["gpu_layers"].as_f64().unwrap();
        assert_eq!(command[..4], ["lms", "load", "llama", "--gpu"]);
        assert!(layers < 32.0 && (layers - 0.1..=layers).contains(&(command[4].parse::<f64>().unwrap() * 33.0)));
        let again = judge(&command.join(" "));
        assert_eq!((&again["verdict"], &again["asked"]), (&json!("fits"), &report["planned"]));
    }
    assert_eq!(check(&sandbox, "llama --gpu off")["asked"]["gpu_layers"], 0);
}

#[test]
fn what_loads_nothing_runs_in_silence() {
    let sandbox = studio(&["4060"], &[]);
    for args in [
        "",
        "ps",
        "unload --all",
        "server start",
        "load --help",
        "load llama -v",
        "--verbose load llama",
        "load llama -c 131072 --estimate-only",
    ] {
        let run = sandbox.run(&format!("lms {args}"));
        assert_eq!((run.stdout, run.stderr), (format!("ran {args}\n"), String::new()));
    }
    assert_eq!(listings(&sandbox), 0);
}

#[test]
fn anything_ambiguous_runs_as_typed() {
    let (mut remote, mut mlx) = (entry("far", "a/b/c.gguf"), entry("mlx", "a/mlx"));
    (remote["deviceIdentifier"], mlx["format"]) = (json!("d1"), json!("safetensors"));
    let sandbox = studio(&["4060"], &[entry("llama-3.1-8b-instruct", "a/b/gone.gguf"), remote, mlx]);
    sandbox.write("variants.json", "[]");
    let line = |args: &&str| {
        let run = sandbox.run(&format!("lms load {args} -c 131072"));
        assert_eq!(run.stdout, format!("ran load {args} -c 131072\n"));
        run.stderr.replace("vramguard: running lms as typed, unchecked:", &format!("{args}:"))
    };
    let cases = [
        "-y",
        "llama-3.1-8b",
        "llama -y",
        "zzz",
        "far",
        "far --local",
        "mlx",
        "instruct",
        "llama-3.1-8b -y --host 127.0.0.1",
        "llama-3.1-8b -y --brand-new",
        "llama-3.1-8b -y --gpu 33",
        "llama-3.1-8b -y --speculative-draft-model zzz",
    ];
    assert_snapshot!(cases.iter().map(line).collect::<String>(), @"
    -y: the model will be picked from a list
    llama-3.1-8b: `llama-3.1-8b` matches 2 models; with `--yes`, a whole key picks one
    llama -y: `llama` matches 2 models; with `--yes`, a whole key picks one
    zzz: `zzz` matches no model
    far: far is on another machine
    far --local: `far` matches no model
    mlx: mlx is in the format safetensors, and only GGUF is estimated
    instruct: the file of llama-3.1-8b-instruct is not in LM Studio's models folder
    llama-3.1-8b -y --host 127.0.0.1: it names another LM Studio, which may be elsewhere
    llama-3.1-8b -y --brand-new: `--brand-new` is not a flag that vramguard knows
    llama-3.1-8b -y --gpu 33: `--gpu 33` is not off, max, or from 0 to 1
    llama-3.1-8b -y --speculative-draft-model zzz: the draft model: `zzz` matches no model
    ");
    assert_eq!(check(&sandbox, "LLAMA-3.1-8B -y")["verdict"], "fits");
}

#[test]
fn models_are_listed_again_only_when_they_change() {
    let sandbox = studio(&["4060"], &[]);
    assert_eq!(check(&sandbox, &format!("--exact {LLAMA}"))["verdict"], "fits");
    assert_eq!(listings(&sandbox), 0);
    assert_eq!([check(&sandbox, "llama")["verdict"].take(), check(&sandbox, "l8b")["verdict"].take()], ["fits"; 2]);
    assert_eq!(listings(&sandbox), 1);
    Gguf::qwen_half_b().write(sandbox.path(".lmstudio/models/qwen/small/q.gguf"));
    sandbox.write("models.json", serde_json::to_string_pretty(&[entry("qwen", "qwen/small/q.gguf")]).unwrap());
    assert_eq!(check(&sandbox, "qwen")["asked"]["gpu_layers"], 25);
}

#[test]
fn a_catalogue_model_is_its_selected_variant() {
    let mut model = entry("qwen/qwen3", "qwen/qwen3");
    model["selectedVariant"] = json!("qwen/qwen3@q4_k_m");
    let variant = |quant: &str| {
        let mut variant = entry(&format!("qwen/qwen3@{quant}"), "qwen/qwen3");
        variant["indexedModelIdentifier"] = json!(format!("qwen/qwen3@community/qwen3-gguf/qwen3-{quant}.gguf"));
        variant
    };
    let sandbox = studio(&["3090"], &[model.clone()]);
    sandbox.write(
        "variants.json",
        json!([{"model": model, "variants": [variant("q4_k_m"), variant("q8_0")]}]).to_string(),
    );
    Gguf::qwen_14b().write(sandbox.path(".lmstudio/models/community/Qwen3-GGUF/Qwen3-Q4_K_M.gguf"));
    Gguf::qwen_half_b().write(sandbox.path(".lmstudio/models/community/Qwen3-GGUF/Qwen3-Q8_0.gguf"));
    assert_eq!(check(&sandbox, "qwen/qwen3")["asked"]["gpu_layers"], 41);
}

#[test]
fn the_home_pointer_and_the_models_folder_are_followed() {
    let sandbox = studio(&["4060"], &[]);
    fs::rename(sandbox.path(".lmstudio/models"), sandbox.path("my models")).unwrap();
    sandbox.write(".lmstudio-home-pointer", format!("{}\r\n", sandbox.path("elsewhere").display()));
    let settings = json!({"downloadsFolder": sandbox.path("my models"), "defaultContextLength": {"type": "max"}});
    sandbox.write("elsewhere/settings.json", format!("\u{feff}{settings}"));
    assert_eq!(check(&sandbox, "llama")["asked"]["context"], 131_072);
    sandbox.write("elsewhere/settings.json", "{");
    assert_snapshot!(sandbox.run("lms load llama"), @"
    exit 0
    --- stderr
    vramguard: running lms as typed, unchecked: ~/elsewhere/settings.json: EOF while parsing an object at line 1 column 1
    --- stdout
    ran load llama
    ");
}

#[test]
fn settings_saved_in_the_app_count_under_the_flags() {
    let mut sandbox = studio(&["3090"], &[]);
    // The app does not see this.
    sandbox.set("CUDA_VISIBLE_DEVICES", "");
    let fields = json!([
        {"key": "llm.load.contextLength", "value": 32768},
        {"key": "llm.load.llama.acceleration.offloadRatio", "value": 0.5},
        {"key": "llm.load.llama.kCacheQuantizationType", "value": {"checked": true, "value": "q8_0"}},
        {"key": "llm.load.llama.vCacheQuantizationType", "value": {"checked": false, "value": "q4_0"}},
    ]);
    sandbox.write(format!("{SAVED}/{LLAMA}.json"), json!({"preset": "", "load": {"fields": fields}}).to_string());
    let saved = check(&sandbox, "llama")["asked"].take();
    assert_eq!([&saved["context"], &saved["gpu_layers"]], [32768, 17]);
    let typed = check(&sandbox, "llama -c 8192 --gpu max")["asked"].take();
    assert_eq!(typed["gpus"][0]["kv_bytes"], (272 + 512) << 20);
}

#[test]
fn a_projector_beside_the_model_and_a_draft_model_are_counted() {
    let sandbox = studio(&["3090"], &[entry("tiny", "qwen/small/q.gguf")]);
    Gguf::qwen_half_b().write(sandbox.path(".lmstudio/models/qwen/small/q.gguf"));
    let weights = |args| check(&sandbox, args)["asked"]["gpus"][0]["weights_bytes"].as_u64().unwrap() >> 20;
    let alone = weights("llama");
    assert!((490..520).contains(&(weights("llama --speculative-draft-simple --speculative-draft-model tiny") - alone)));
    Gguf::projector().write(sandbox.path(".lmstudio/models").join(LLAMA).with_file_name("mmproj-F16.gguf"));
    assert!((790..830).contains(&(weights("llama") - alone)));
}
