//! `--gpu`: cards by name.

use serde_json::Value;

use crate::support::Sandbox;
use crate::support::gguf::Gguf;

fn gpus(sandbox: &Sandbox, options: &str) -> Vec<Value> {
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    let report = sandbox.run(&format!("check --format json {options} llama-server -m m.gguf -c 4096")).json();
    report["asked"]["gpus"].as_array().unwrap().clone()
}

#[test]
fn a_named_card_is_judged_as_the_driver_would_show_it() {
    for card in ["1080", "h100"] {
        let read = gpus(&Sandbox::with_cards(&[card]), "");
        assert_eq!(gpus(&Sandbox::new(), &format!("--gpu {card}")), read, "{card}");
    }
}

/// The sizes that llama.cpp printed on Linux, in logs that their owners published.
#[test]
fn a_named_card_has_the_memory_that_real_ones_offer() {
    let sandbox = Sandbox::new();
    let logged = [("3060", 11906), ("3090", 24124), ("4060ti", 15944), ("5060ti", 15825), ("5070ti", 15808)];
    for (card, mib) in logged.into_iter().chain([("p40", 22905), ("l4", 22565), ("l40s", 45467), ("a100-40g", 40326)]) {
        let free = gpus(&sandbox, &format!("--gpu {card}"))[0]["free_bytes"].as_u64().unwrap() >> 20;
        assert!((mib - 16..=mib).contains(&free), "{card}: {free}");
    }
}

#[test]
fn counts_and_sizes_combine_with_names() {
    let shown = |options| {
        let show =
            |gpu: &Value| format!("{} {}", gpu["name"].as_str().unwrap(), gpu["free_bytes"].as_u64().unwrap() >> 20);
        gpus(&Sandbox::new(), options).iter().map(show).collect::<Vec<_>>().join(", ")
    };
    assert_eq!(shown("--gpu 2xT4,rtx3090"), "Tesla T4 14912, Tesla T4 14912, RTX 3090 24120");
    assert_eq!(shown("--gpu 7900xtx,"), "Radeon RX 7900 XTX 24560");
    assert_eq!(shown("--vram 2x8G"), "GPU 8192, GPU 8192");
    assert_eq!(shown("--vram 9G --gpu 3060"), "RTX 3060 9216");
}

#[test]
fn a_wrong_card_or_count_is_named() {
    for (value, message) in [
        ("4095", "`4095` is not a known card; the nearest are 4090"),
        ("0x4090", "`0x4090` names no GPU"),
        (",", "`,` names no GPU"),
        ("64xl4,t4", "more than the limit of 64 GPUs"),
    ] {
        let run = Sandbox::new().run(&format!("check --gpu {value} llama-server"));
        assert!(run.stderr.contains(message) && run.status == Some(2), "{run}");
    }
}
