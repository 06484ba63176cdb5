//! What users of real cards have reported in KoboldCpp's issues.

use super::{check, machine, release};
use crate::support::gguf::{Gguf, Q4_K, Q8_0, Shape};

/// Issue 1882: the two cards showed 26.1 and 24.1 GiB in use, and the log 11826 and 11380 MiB of weights.
#[test]
fn a_24b_model_on_two_cards_pays_for_a_pipeline_only_in_a_release_that_makes_one() {
    let sandbox = machine(&[]);
    Gguf::dense("llama", Shape::of([40, 5120, 32768, 32, 8, 128, 131_072, 131_072]), Q8_0)
        .write(sandbox.path("24b.gguf"));
    let mib = |version, more, figure| {
        let flags = "24b.gguf --usecuda --flashattention --gpulayers 99 -c 131072 -b 4096 --tensor_split 1 1";
        let report =
            check(&sandbox, &format!("--vram 32G,32G --margin exact {} {flags} {more}", release(&sandbox, version)));
        [0, 1].map(|gpu| report["asked"]["gpus"][gpu][figure].as_u64().unwrap_or_else(|| panic!("{report}")) >> 20)
    };
    assert_eq!(mib("1.102.3", "", "weights_bytes"), [11826, 11380]);
    let plain = mib("1.102.3", "", "need_bytes");
    for (need, shown) in plain.into_iter().zip([26726, 24678]) {
        assert!((shown..shown + 1536).contains(&need), "{plain:?}");
    }
    let pipelined = |version, more| mib(version, more, "need_bytes")[0] > plain[0] + 4096;
    assert!(!pipelined("1.105", "") && pipelined("1.105", "--pipelineparallel"));
    assert!(pipelined("1.110", "") && !pipelined("1.110", "--nopipelineparallel"));
}

/// Issues 2088 and 1473.
#[test]
fn the_cache_is_not_quantised_where_that_is_reported_to_break() {
    let sandbox = machine(&[]);
    for architecture in ["gemma3", "gemma4"] {
        let model = Gguf::dense(architecture, Shape::of([48, 3840, 15360, 16, 8, 256, 262_208, 131_072]), Q4_K);
        model.set("attention.sliding_window", 1024).write(sandbox.path(format!("{architecture}.gguf")));
    }
    for (version, args, breaks) in [
        ("1.111", "gemma4.gguf", true),
        ("1.111", "gemma4.gguf --noshift", false),
        ("1.111", "gemma3.gguf", false),
        ("1.88", "gemma3.gguf", true),
    ] {
        let line =
            format!("--vram 16G {} --model {args} --contextsize 32768 --gpulayers 99", release(&sandbox, version));
        assert_eq!(check(&sandbox, &line)["command"].to_string().contains("--quantkv"), !breaks, "{line}");
        let notes = check(&sandbox, &format!("{line} --quantkv 1"))["notes"].to_string();
        assert_eq!(notes.contains("is reported to"), breaks, "{line}: {notes}");
    }
}
