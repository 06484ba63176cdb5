//! Asking the installed llama.cpp what a model takes. `tests/engines/test_asking.py` asks a real one.

use std::fs;

use serde_json::Value;

use crate::support::Sandbox;
use crate::support::gguf::{Gguf, Q4_K, Shape};

const MIB: u64 = 1 << 20;
const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/llama-server");

/// Of 32 blocks that each keep 4 KiB a cell, the first 8 see all tokens and the next 16 see 1024. The last 8 keep
/// 5 MiB of state each instead. Sets `$cache`, and logs as llama.cpp does.
const CACHES: &str = r#"
echo "$*" >> "$HOME/questions"
while [ $# -gt 0 ]; do case $1 in -c) cells=$2;; -ctk) [ $2 = q8_0 ] && size=34 || size=64;; esac; shift; done
full=$((cells * size / 4096)) window=$((3 * size / 4))
cache=$((2 * full + 2 * window + 40))
blocks() { for block in $(seq $2 $3); do echo "0.00.3 D $1 layer  $block: dev = CUDA0"; done; }
kv() { echo "0.00.3 D llama_kv_cache: size = $((2 * $2)).00 MiB ( $1 cells,  8 layers,  1/1 seqs), K (x): $2.00 MiB, V (x):  $2.00 MiB"; }
log() {
  echo '0.00.2 D print_info: n_swa                 = 1024'
  blocks llama_kv_cache: 0 7; echo '0.00.3 D llama_kv_cache:   CUDA0 KV buffer size =  0.00 MiB'; kv $cells $full
  blocks llama_kv_cache: 8 23; kv 1536 $window
  blocks llama_memory_recurrent, 24 31
  echo '0.00.3 D llama_memory_recurrent: size =   40.00 MiB (     1 cells,  32 layers,  1 seqs), R (f32):  1.00 MiB'
} >&2
"#;
/// They land in the middle of a line of the log, as they sometimes do.
const TOTALS: &str = "printf '0.00.4 D ' >&2; echo CUDA0 3992 $cache 10; echo Host 692 0 300";

/// With the 8B model as `m.gguf`, the same under a name that nobody knows as `new.gguf`, and build 11669.
fn machine(fit_params: &str) -> Sandbox {
    let sandbox = Sandbox::with_cards(&["3090"]);
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    Gguf::dense("novel", Shape::of([32, 4096, 14336, 32, 8, 128, 128_256, 131_072]), Q4_K)
        .write(sandbox.path("new.gguf"));
    sandbox.script("bin/llama-server", &format!("cat '{FIXTURES}/help-11669.txt'"));
    sandbox.script("bin/llama-fit-params", &format!("{CACHES}\n{fit_params}"));
    sandbox
}

fn check(sandbox: &Sandbox, args: &str) -> Value {
    sandbox.run(&format!("check --format json {args}")).json()
}

fn mib(sandbox: &Sandbox, flags: &str, figure: &str) -> u64 {
    let report = check(sandbox, &format!("llama-server -m new.gguf {flags}"));
    assert_eq!(report["asked"]["source"], "engine", "{report}");
    (report["asked"]["gpus"][0][figure].as_u64().unwrap() + MIB / 2) / MIB
}

fn questions(sandbox: &Sandbox) -> usize {
    fs::read_to_string(sandbox.path("questions")).unwrap_or_default().lines().count()
}

#[test]
fn three_answers_size_an_unknown_architectures_cache_under_any_settings() {
    let sandbox = machine(&format!("log; {TOTALS}"));
    for (flags, cache) in [
        ("-c 32768 -np 1", 1024 + 96 + 40),
        ("-c 32768", 1024 + 288 + 4 * 40),
        ("-c 32768 -np 2 -ub 1024", 1024 + 256 + 2 * 40),
        ("-c 65536 -np 1 -ctk q4_0 -ctv q4_0", 576 + 27 + 40),
        ("-c 8192 -np 1 --swa-full", 256 + 512 + 40),
        ("-c 32768 -np 1 -ngl 17", 48 + 40),
    ] {
        assert_eq!(mib(&sandbox, flags, "kv_bytes"), cache, "{flags}");
    }
    assert_eq!(questions(&sandbox), 3);
}

#[test]
fn a_question_whose_log_was_cut_short_is_asked_again() {
    let sandbox = machine(&format!("[ -e cut ] && log; touch cut; {TOTALS}"));
    assert_eq!(mib(&sandbox, "-c 32768", "kv_bytes"), 1024 + 288 + 4 * 40);
    assert_eq!(questions(&sandbox), 4);
}

#[test]
fn the_totals_alone_give_the_part_for_each_cell_and_the_fixed_part() {
    let sandbox = machine(TOTALS);
    assert!(mib(&sandbox, "-c 50176 -np 1", "kv_bytes").abs_diff(1568 + 96 + 40) <= 1);
}

#[test]
fn weights_follow_the_engine_and_a_compute_buffer_only_rises_to_it() {
    let figures = |totals| {
        let sandbox = machine(&format!("log; {totals}; echo Host 692 0 300"));
        ["weights_bytes", "compute_bytes"].map(|figure| mib(&sandbox, "-c 4096 -np 1", figure))
    };
    let [weights, compute] = figures("echo CUDA0 3992 $cache 10");
    assert_eq!(figures("echo CUDA0 3992 $cache 20"), [weights, compute]);
    let [lighter, larger] = figures("echo CUDA0 3492 $cache 2000");
    assert!((weights - lighter).abs_diff(500) <= 1 && (2000..2200).contains(&larger), "{lighter} {larger}");
}

#[test]
fn only_what_the_formulas_do_not_know_is_asked_unless_told() {
    let mut sandbox = machine(&format!("log; {TOTALS}"));
    let source = |sandbox: &Sandbox, args| check(sandbox, args)["asked"]["source"].clone();
    assert_eq!(source(&sandbox, "llama-server -m m.gguf"), "formula");
    assert_eq!(source(&sandbox, "--measure never llama-server -m new.gguf"), "formula");
    assert_eq!(questions(&sandbox), 0);
    assert_eq!(source(sandbox.set("VRAMGUARD_MEASURE", "always"), "llama-server -m m.gguf"), "engine");
    sandbox.unset("VRAMGUARD_MEASURE");
    sandbox.script("bin/llama-server", &format!("cat '{FIXTURES}/help-11669.txt'; echo '--from-next-year N'"));
    assert_eq!(source(&sandbox, "llama-server -m m.gguf"), "engine");
}

#[test]
fn a_new_file_or_build_is_asked_about_again() {
    let sandbox = machine(&format!("log; {TOTALS}"));
    mib(&sandbox, "", "kv_bytes");
    sandbox.script("bin/llama-fit-params", &format!("{CACHES}\nlog; {TOTALS} # upgraded"));
    mib(&sandbox, "", "kv_bytes");
    fs::File::options().append(true).open(sandbox.path("new.gguf")).unwrap().set_len(6 << 30).unwrap();
    mib(&sandbox, "", "kv_bytes");
    assert_eq!(questions(&sandbox), 9);
}

#[test]
fn after_a_failure_the_formulas_stand_and_the_next_launch_does_not_wait() {
    let sandbox = machine("echo 'error: unknown model architecture' >&2; exit 1");
    for _ in 0..2 {
        let report = check(&sandbox, "llama-server -m new.gguf -c 8192 -np 1");
        assert_eq!(report["asked"]["source"], "formula");
        assert_eq!(report["asked"]["gpus"][0]["kv_bytes"], 1024 * MIB);
        assert!(report["notes"].to_string().contains("unknown model architecture"), "{report}");
    }
    assert_eq!(questions(&sandbox), 1);
}

#[test]
fn a_server_is_asked_only_if_it_has_the_measuring_role() {
    let sandbox = machine("");
    fs::remove_file(sandbox.path("bin/llama-fit-params")).unwrap();
    let device = r#"{\"name\":\"CUDA0\",\"model\":4186000000,\"context\":$((cache << 20)),\"compute\":1,\"total\":9}"#;
    let install = |more_help| {
        let help = format!("[ \"$1\" = --help ] && {{ cat '{FIXTURES}/help-11669.txt'; echo '{more_help}'; exit; }}");
        let answer =
            format!(r#"echo "cmd_child_to_router:state:{{\"payload\":{{\"max\":{{\"devices\":[{device}]}}}}}}""#);
        let role = "[ $LLAMA_SERVER_CHILD_ROLE$LLAMA_SERVER_ROUTER_PORT = measure0 ] || exit";
        sandbox.script("bin/llama-server", &format!("{help}\n{CACHES}\n{role}\nlog; {answer}"));
    };
    install("");
    assert_eq!(check(&sandbox, "--measure always llama-server -m new.gguf")["asked"]["source"], "formula");
    assert_eq!(questions(&sandbox), 0);
    install("--models-memory-margin N");
    assert_eq!(mib(&sandbox, "-c 32768 -np 1", "kv_bytes"), 1024 + 96 + 40);
}
