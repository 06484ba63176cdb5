//! llama-server's command line, read and rewritten.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use insta::assert_snapshot;

use crate::support::Sandbox;
use crate::support::fake_tool::{FakeTool, wait_until};
use crate::support::gguf::{F16, Gguf};

/// With the 8B model as `m.gguf`, and a stand-in for one build.
fn machine(cards: &[&str], build: u32) -> (Sandbox, FakeTool) {
    let mut sandbox = Sandbox::with_cards(cards);
    let tool = FakeTool::install(&mut sandbox, "llama-server");
    tool.llama_build(build);
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    (sandbox, tool)
}

fn rewritten(sandbox: &Sandbox, args: &str) -> String {
    let run = sandbox.run(&format!("--dry-run {args}"));
    assert_eq!(run.status, Some(0), "{run}");
    run.stdout.trim_end().to_owned()
}

fn asked(sandbox: &Sandbox, flags: &str) -> serde_json::Value {
    sandbox.run(&format!("check --format json llama-server {flags}")).json()["asked"].take()
}

#[test]
fn a_command_that_fits_runs_byte_for_byte() {
    let (sandbox, tool) = machine(&["3090"], 7880);
    let args = [&b"-m"[..], b"m.gguf", b"--ctx_size", b"32768", b"--alias", b"caf\xe9", b"--from-a-fork", b""];
    let args = args.map(OsStr::from_bytes);
    assert!(sandbox.guard().arg("llama-server").args(args).output().unwrap().status.success());
    assert_eq!(tool.argv(0)[1..], args);
}

#[test]
fn a_value_that_looks_like_a_flag_is_a_value() {
    let (sandbox, _) = machine(&["3090"], 7880);
    assert_eq!(asked(&sandbox, "-c 2048 --alias -c -m m.gguf -r --help")["context"], 2048);
}

#[test]
fn the_last_value_wins_and_numbers_end_at_the_first_letter() {
    let (mut sandbox, _) = machine(&["3090"], 7880);
    sandbox.set("LLAMA_ARG_CTX_SIZE", "1024").set("LLAMA_ARG_MODEL", "m.gguf");
    assert_eq!(asked(&sandbox, "")["context"], 1024);
    assert_eq!(asked(&sandbox, "-c 512 --ctx-size 4096x")["context"], 4096);
    assert_eq!(asked(&sandbox, "-c 0")["context"], 131_072);
    assert!(sandbox.run("--dry-run llama-server -c 8k").stderr.contains("reads `-c 8k` as 8 tokens"));
}

#[test]
fn switches_in_the_environment_follow_the_build() {
    let cases = [
        (6800, "LLAMA_ARG_NO_KV_OFFLOAD", "1", false),
        (6800, "LLAMA_ARG_NO_KV_OFFLOAD", "0", true),
        (6800, "LLAMA_ARG_KV_OFFLOAD", "0", true),
        (7880, "LLAMA_ARG_NO_KV_OFFLOAD", "0", false),
        (7880, "LLAMA_ARG_KV_OFFLOAD", "off", false),
        (7880, "LLAMA_ARG_KV_OFFLOAD", "enabled", true),
    ];
    for (build, name, value, on_gpu) in cases {
        let (mut sandbox, _) = machine(&["3090"], build);
        let estimate = asked(sandbox.set(name, value), "-m m.gguf -c 8192");
        assert_eq!(estimate["gpus"][0]["kv_bytes"] != 0, on_gpu, "{build} {name}={value}");
    }
}

#[test]
fn defaults_follow_the_build() {
    for (build, context, slots, layers) in
        [(5649, 4096, 1, 0), (6800, 4096, 1, 33), (7423, 131_072, 4, 33), (9222, 131_072, 4, 33)]
    {
        let estimate = asked(&machine(&["h100"], build).0, "-m m.gguf");
        let found = ["context", "slots", "gpu_layers"].map(|field| estimate[field].clone());
        assert_eq!(found, [context, slots, layers], "{build}");
    }
}

#[test]
fn each_build_gets_its_own_spelling() {
    let line = |build| rewritten(&machine(&["4060"], build).0, "llama-server -m m.gguf -c 32768 -ngl 99");
    assert_eq!(line(5649), "llama-server -m m.gguf -c 32768 -ngl 99 -ctk q8_0 -ctv q8_0 -fa");
    assert_eq!(line(7880), "llama-server -m m.gguf -c 32768 -ngl 99 -ctk q8_0 -ctv q8_0 -fa on");
}

#[test]
fn a_changed_flag_keeps_its_name_and_place_and_loses_its_repeats() {
    let (mut sandbox, _) = machine(&["4060"], 7880);
    sandbox.set("LLAMA_ARG_CTX_SIZE", "512");
    assert_snapshot!(rewritten(&sandbox, "--keep kv llama-server -c 1 -m m.gguf --ctx_size 65536 --jinja -ngl 99"), @"env -u LLAMA_ARG_CTX_SIZE llama-server -m m.gguf --ctx_size 19456 --jinja -ngl 99");
}

#[test]
fn experts_move_by_the_flag_that_the_build_has() {
    let line = |build, flags| {
        let (sandbox, _) = machine(&["3060"], build);
        Gguf::moe().write(sandbox.path("m.gguf"));
        rewritten(&sandbox, &format!("--keep kv,flash llama-server -m m.gguf -c 4096 -ngl 99 {flags}"))
    };
    assert_snapshot!(line(7880, "-ncmoe 3 -ncmoe 1"), @"llama-server -m m.gguf -c 4096 -ngl 99 -ncmoe 22");
    assert_snapshot!(line(7880, "-ncmoe 3 -ot blk.1.ffn=CUDA0"), @"llama-server -m m.gguf -c 4096 -ngl 99 -ncmoe 3 -ot 'blk.1.ffn=CUDA0' -ncmoe 22");
    assert_snapshot!(line(5649, ""), @r#"llama-server -m m.gguf -c 4096 -ngl 99 -ot "blk\\.(0|1|2|3|4|5|6|7|8|9|10|11|12|13|14|15|16|17|18|19|20|21)\\.ffn_(up|down|gate)_exps=CPU""#);
}

#[test]
fn a_plan_is_pinned_only_where_the_tools_fitter_would_cut_it() {
    let (sandbox, _) = machine(&["4060"], 7880);
    assert_eq!(rewritten(&sandbox, "llama-server -m m.gguf -c 8192"), "llama-server -m m.gguf -c 8192");
    assert_snapshot!(sandbox.run("--dry-run llama-server -m m.gguf -c 18432"), @"
    exit 0
    --- stderr
    vramguard: needs 7.5 GiB, which fits, but llama-server's own auto-fit wants more room and would cut it
    vramguard:   placement  auto-fit → fixed    -ngl 33
    vramguard: now needs 7.5 GiB, all 33 layers on the GPU
    --- stdout
    llama-server -m m.gguf -c 18432 -ngl 33
    ");
    let unfitted = "llama-server -m m.gguf -c 18432 -fit off";
    assert_eq!(rewritten(&sandbox, unfitted), unfitted);
}

#[test]
fn layers_that_must_move_are_left_to_an_active_fitter_that_keeps_more_of_them() {
    let (sandbox, _) = machine(&["3090"], 7880);
    Gguf::llama_70b().write(sandbox.path("big.gguf"));
    assert_snapshot!(sandbox.run("--dry-run llama-server -m big.gguf"), @"
    exit 0
    --- stderr
    vramguard: needs 85.5 GiB (39.6 GiB file × 1.15 + 40.0 GiB KV cache); RTX 3090 has 23.7 GiB free
    vramguard:   KV cache   f16 → q8_0               -ctk q8_0 -ctv q8_0 -fa on
    vramguard:   context    131072 → 19456           -c 19456
    vramguard:   placement  all on GPU → auto-fit    -fitt 1118
    vramguard: llama-server's own auto-fit places the weights; expect about 19.7 GiB of them in RAM, at about 1.3 tokens/s; 16 if it all fitted
    vramguard: note: the speed assumes RAM of 64 GB/s; `--ram-speed` sets it
    vramguard: hint: a quant of at most 17.8 GiB would stay wholly on the GPU
    vramguard: hint: with `--min-ctx 32768` context would be 35840, not 19456, with 21.5 GiB of weights in RAM, at about 1.1 tokens/s
    vramguard: hint: with `--margin exact` 18.7 GiB of weights would be in RAM, not 19.7 GiB, at about 1.3 tokens/s
    --- stdout
    llama-server -m big.gguf -ctk q8_0 -ctv q8_0 -fa on -c 19456 -fitt 1118
    ");
    let planned = sandbox.run("check --format json llama-server -m big.gguf").json()["planned"].take();
    assert!(planned["gpu_layers"].is_null() && planned["context"].as_u64() >= Some(16384), "{planned}");
}

#[test]
fn an_even_split_on_uneven_cards_is_rebalanced_and_nothing_else() {
    let (sandbox, _) = machine(&["3090", "4060"], 7880);
    Gguf::llama_8b_in(F16).write(sandbox.path("m.gguf"));
    assert_snapshot!(sandbox.run("--dry-run llama-server -m m.gguf -c 32768 -ngl 99 -ts 1,1"), @"
    exit 0
    --- stderr
    vramguard: needs 10.6 GiB (7.6 GiB file × 1.15 + 1.9 GiB KV cache); RTX 4060 (#1) has 7.7 GiB free
    vramguard:   split  1:1 → 33:0    -ts 33,0
    vramguard: now needs 21.3 GiB, all 33 layers on RTX 3090 (#0)
    --- stdout
    llama-server -m m.gguf -c 32768 -ngl 99 -ts '33,0'
    ");
}

#[test]
fn devices_are_listed_in_the_tools_order() {
    let (sandbox, _) = machine(&["3090", "3060", "4060"], 7880);
    let names = |flags| {
        let estimate = asked(&sandbox, &format!("-m m.gguf -c 4096 {flags}"));
        estimate["gpus"]
            .as_array()
            .unwrap()
            .iter()
            .map(|gpu| gpu["name"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    assert_eq!(names("-dev CUDA2,CUDA0"), ["RTX 4060", "RTX 3090"]);
    assert_eq!(names("-sm none -mg 1"), ["RTX 3090", "RTX 3060", "RTX 4060"]);
    assert_eq!(names("-dev CUDA1 -md m.gguf -devd CUDA0"), ["RTX 3060", "RTX 3090"]);
    assert_eq!(names("-dev none"), [""; 0]);
}

#[test]
fn fewer_slots_keep_the_least_context_each() {
    let (sandbox, _) = machine(&["4060"], 7880);
    assert_snapshot!(sandbox.run("--dry-run llama-server -m m.gguf -c 131072 -np 8 -ngl 99"), @"
    exit 0
    --- stderr
    vramguard: needs 21.3 GiB (4.6 GiB file × 1.15 + 16.0 GiB KV cache); RTX 4060 has 7.7 GiB free
    vramguard:   KV cache  f16 → q8_0        -ctk q8_0 -ctv q8_0 -fa on
    vramguard:   context   131072 → 36864    -c 36864
    vramguard:   slots     8 → 4             -np 4
    vramguard: now needs 7.7 GiB, all 33 layers on the GPU, context 9216 for each of 4 slots
    vramguard: hint: with `--min-ctx 32768` context would be 18432, not 9216, with 2 slots
    vramguard: hint: with `--margin exact` slots would be 5, not 4, with a context of 8192
    --- stdout
    llama-server -m m.gguf -c 36864 -np 4 -ngl 99 -ctk q8_0 -ctv q8_0 -fa on
    ");
}

#[test]
fn kept_layers_send_the_cache_to_ram() {
    let (sandbox, _) = machine(&["4060"], 7880);
    let line = rewritten(&sandbox, "--keep layers,ctx --ram 64G llama-server -m m.gguf -c 65536 -ngl 99");
    assert_eq!(line, "llama-server -m m.gguf -c 65536 -ngl 99 -nkvo");
}

#[test]
fn without_a_gpu_the_plan_is_made_against_ram() {
    let (sandbox, _) = machine(&["4060"], 7880);
    assert_snapshot!(sandbox.run("--dry-run --ram 8G llama-server -m m.gguf -c 131072 -dev none --no-mmap"), @"
    exit 0
    --- stderr
    vramguard: needs 21.2 GiB of RAM; 8.0 GiB is available
    vramguard: prompt caches may grow to 8.0 GiB, but RAM has room for 31 MiB
    vramguard:   KV cache      f16 → q8_0         -ctk q8_0 -ctv q8_0 -fa on
    vramguard:   context       131072 → 44032     -c 44032
    vramguard:   prompt cache  8.0 GiB → 0 MiB    -cram 0
    vramguard: now needs 8.0 GiB of RAM, no GPU in use
    --- stdout
    llama-server -m m.gguf -c 44032 -dev none --no-mmap -ctk q8_0 -ctv q8_0 -fa on -cram 0
    ");
}

#[test]
fn the_newest_release_reads_its_config_file_however_it_was_saved() {
    let sandbox = Sandbox::new();
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    let text = "\u{feff}version = 1\r\nctx-size = 2048 ; short\r\n[other]\r\nc = 1\r\n[*]\r\nLLAMA_ARG_N_PARALLEL=2\r\nnkvo = true\r\n";
    sandbox.write(".config/llama.cpp/config.ini", text);
    let estimate = sandbox.run("check --format json --vram 24G llama serve -m m.gguf").json()["asked"].take();
    assert_eq!([&estimate["context"], &estimate["slots"], &estimate["gpus"][0]["kv_bytes"]], [2048, 2, 0]);
}

#[test]
fn a_command_that_loads_no_model_runs_in_silence() {
    let (mut sandbox, _) = machine(&["4060"], 7880);
    sandbox.script("bin/llama", "true");
    for command in ["llama-server --version", "llama-server -m m.gguf --list-devices", "llama download x"] {
        assert_eq!(sandbox.set("SIMGPU_DIR", "absent").run(command).to_string(), "exit 0\n", "{command}");
    }
}

#[test]
fn what_cannot_be_judged_runs_as_typed_after_one_line() {
    let (sandbox, tool) = machine(&["4060"], 7880);
    sandbox.write("page.gguf", "<!DOCTYPE html><html>not found</html>");
    let cases = [
        "",
        "-m absent.gguf",
        "-m page.gguf",
        "-m m.gguf -c",
        "-m m.gguf -c many",
        "-m m.gguf -c 99999999999999999999",
        "-m m.gguf -ctk Q8_0",
        "-m m.gguf -fa -c",
        "-m m.gguf -dev CUDA7",
        "-m m.gguf -ot 'blk.(1=CPU'",
        "--gpt-oss-20b-default",
    ];
    let said: String = cases.iter().map(|flags| sandbox.run(&format!("llama-server {flags}")).stderr).collect();
    assert_snapshot!(said, @"
    vramguard: a router with no models yet
    vramguard: note: a model that is added later runs unchecked until the router is restarted
    vramguard: running llama-server as typed, unchecked: absent.gguf: No such file or directory (os error 2)
    vramguard: running llama-server as typed, unchecked: page.gguf: not a GGUF file
    vramguard: running llama-server as typed, unchecked: `-c` lacks its value
    vramguard: running llama-server as typed, unchecked: `-c many` is not a number
    vramguard: running llama-server as typed, unchecked: `-c 99999999999999999999` is above the limit of 268435456
    vramguard: running llama-server as typed, unchecked: `-ctk Q8_0` is not a cache type
    vramguard: running llama-server as typed, unchecked: `-fa -c` is not on, off or auto
    vramguard: running llama-server as typed, unchecked: `-dev CUDA7` names CUDA7, which is not among the 1 GPUs found
    vramguard: running llama-server as typed, unchecked: the pattern `blk.(1` of `-ot` cannot be read: unclosed group
    vramguard: running llama-server as typed, unchecked: `--gpt-oss-20b-default` brings in a model or devices that cannot be seen from here
    ");
    assert_eq!(tool.runs(), cases.map(|flags| flags.replace('\'', "")));
}

#[test]
fn help_is_asked_for_once_and_without_the_users_variables() {
    let mut sandbox = Sandbox::new();
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    let help = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/llama-server/help-7880.txt");
    sandbox.script("bin/llama-server", &format!("echo \"asked$LLAMA_ARG_THREADS\" >> log; cat '{help}'"));
    sandbox.set("LLAMA_ARG_THREADS", "malformed");
    for _ in 0..2 {
        assert_eq!(sandbox.run("check --vram 24G llama-server -m m.gguf -c 4096").status, Some(0));
    }
    assert_eq!(std::fs::read_to_string(sandbox.path("log")).unwrap(), "asked\n");
}

#[test]
fn a_tool_whose_help_hangs_still_launches() {
    let sandbox = Sandbox::new();
    sandbox.script("bin/llama-server", "[ \"$1\" = --help ] && sleep 600; echo launched \"$@\"");
    assert_snapshot!(sandbox.run("llama-server -m m.gguf"), @"
    exit 0
    --- stderr
    vramguard: running llama-server as typed, unchecked: `~/bin/llama-server --help` did not finish within 8 s
    --- stdout
    launched -m m.gguf
    ");
}

#[test]
fn a_wrapper_is_asked_again_when_the_tool_behind_it_changes() {
    let (sandbox, _) = machine(&["4060"], 7880);
    sandbox.script("wrapper/llama-server", r#"exec "$HOME/real/server" "$@""#);
    for (build, ending) in [(5649, "-fa"), (7880, "-fa on")] {
        let help = format!("{}/tests/fixtures/llama-server/help-{build}.txt", env!("CARGO_MANIFEST_DIR"));
        sandbox.script("real/server", &format!("cat '{help}'"));
        assert!(rewritten(&sandbox, "wrapper/llama-server -m m.gguf -c 32768 -ngl 99").ends_with(ending));
    }
}

#[test]
fn a_help_that_hangs_ends_with_the_guard() {
    let sandbox = Sandbox::new();
    sandbox.script("bin/llama-server", "echo $$ > pid.new; mv pid.new pid; exec sleep 120");
    let mut guard = sandbox.guard().args(["llama-server", "-m", "m.gguf"]).spawn().unwrap();
    wait_until("the tool to be asked", || sandbox.path("pid").exists());
    guard.kill().unwrap();
    guard.wait().unwrap();
    let pid = std::fs::read_to_string(sandbox.path("pid")).unwrap();
    wait_until("it to end", || std::fs::read_link(format!("/proc/{}/exe", pid.trim())).is_err());
}

#[test]
fn a_short_file_draws_a_warning_only_at_launch() {
    let (sandbox, _) = machine(&["3090"], 7880);
    Gguf::llama_8b().write_header(sandbox.path("m.gguf"));
    assert!(!sandbox.run("--dry-run llama-server -m m.gguf -c 4096").stderr.contains("incomplete"));
    assert_snapshot!(sandbox.run("--quiet llama-server -m m.gguf -c 4096"), @"
    exit 0
    --- stderr
    vramguard: warning: m.gguf is shorter than its header says; the download looks incomplete
    ");
}

#[test]
fn a_build_with_no_gpu_backend_draws_a_warning() {
    let (sandbox, tool) = machine(&["4060"], 7880);
    let server = sandbox.script("build/bin/llama-server", &format!("exec '{}' \"$@\"", tool.path.display()));
    let said = || sandbox.run(&format!("--quiet {} -m m.gguf -c 4096", server.display())).stderr;
    assert_eq!(said(), "");
    sandbox.write(format!("build/lib/libggml-cpu{}", std::env::consts::DLL_SUFFIX), "");
    assert_snapshot!(said(), @"vramguard: warning: this looks like a CPU-only build, which will not use the GPU: ~/build/lib holds no GPU backend");
    sandbox.write(format!("build/lib/libggml-cuda{}", std::env::consts::DLL_SUFFIX), "");
    assert_eq!(said(), "");
}

#[test]
fn split_mode_none_charges_the_other_gpus_only_a_context() {
    let (sandbox, _) = machine(&["3090", "3060", "4060"], 7880);
    for main in 0..3 {
        let asked = asked(&sandbox, &format!("-m m.gguf -c 4096 -sm none -mg {main}"));
        let figures = |key| asked["gpus"].as_array().unwrap().iter().map(|gpu| gpu[key] != 0).collect::<Vec<_>>();
        assert_eq!(figures("weights_bytes"), [0, 1, 2].map(|gpu| gpu == main));
        assert_eq!(figures("runtime_bytes"), [true; 3]);
        assert_eq!(asked["gpus"][1]["name"], "RTX 3060");
    }
    Gguf::llama_70b().write(sandbox.path("big.gguf"));
    assert_snapshot!(rewritten(&sandbox, "llama-server -m big.gguf -c 4096 -sm none -mg 1"), @"llama-server -m big.gguf -c 4096 -sm none -mg 1 -ngl 19");
}

#[test]
fn context_beyond_the_trained_length_goes_first() {
    let (sandbox, _) = machine(&["3060"], 7880);
    Gguf::qwen_14b().write(sandbox.path("q.gguf"));
    let command = |flags| format!("--vram 14.5G llama-server -m q.gguf -c 131072 -ngl 99 {flags}");
    assert_snapshot!(rewritten(&sandbox, &command("")), @"llama-server -m q.gguf -c 40960 -ngl 99 -ctk q8_0 -ctv q8_0 -fa on");
    assert_snapshot!(rewritten(&sandbox, &command("--rope-scaling yarn")), @"llama-server -m q.gguf -c 59392 -ngl 99 --rope-scaling yarn -ctk q8_0 -ctv q8_0 -fa on");
    assert_snapshot!(sandbox.run("--quiet --vram 80G llama-server -m q.gguf -c 131072").stderr, @"vramguard: warning: llama-server caps each request at the length that the model was trained for, so none gains from a context above 40960");
}

#[test]
fn what_is_typed_for_the_tools_fitter_is_kept() {
    let (sandbox, _) = machine(&["3060"], 7880);
    let planned =
        |flags| sandbox.run(&format!("check --format json llama-server -m m.gguf {flags}")).json()["planned"].take();
    let gpu = &planned("-fitt 3000")["gpus"][0];
    assert!(gpu["free_bytes"].as_u64().unwrap() - gpu["need_bytes"].as_u64().unwrap() >= 3000 << 20);
    assert!(planned("")["context"].as_u64() < Some(80000));
    assert!(planned("-fitc 80000")["context"].as_u64() >= Some(80000));
}

#[test]
fn a_context_that_nobody_typed_leaves_ram_for_the_weights() {
    let (sandbox, _) = machine(&["4060"], 7880);
    let planned =
        sandbox.run("check --format json --ram 12G llama-server -m m.gguf -dev none").json()["planned"].take();
    let in_ram = planned["ram_bytes"].as_u64().unwrap() + planned["mapped_bytes"].as_u64().unwrap();
    assert!((11 << 30..=12 << 30).contains(&in_ram), "{planned}");
}

#[test]
fn slips_that_would_pass_for_fitting_are_named() {
    let (mut sandbox, _) = machine(&["4060"], 7880);
    Gguf::projector().write(sandbox.path("p.gguf"));
    sandbox.script("llama-server-qwen.sh", "touch started");
    let mut said: String = [
        "llama-server -m p.gguf",
        "llama-server --model=m.gguf",
        "llama-server -m m.gguf -c 32,768",
        "llama-server -m m.gguf -c 4096 -ctk q8_0",
        "llama-server -m m.gguf -c 32768 -ctk q8_0 -ngl 99",
        "./llama-server-qwen.sh --port 9000",
    ]
    .map(|command| sandbox.run(&format!("--quiet --dry-run {command}")).stderr)
    .concat();
    said += &sandbox.set("CUDA_VISIBLE_DEVICES", "1").run("--quiet llama-server -m m.gguf -c 4096").stderr;
    assert_snapshot!(said, @"
    vramguard: running llama-server as typed, unchecked: p.gguf is a projector or an adapter, not a language model
    vramguard: running llama-server as typed, unchecked: llama-server takes no `=` in `--model=m.gguf`; put a space there
    vramguard: warning: llama-server reads `-c 32,768` as 32 tokens; write the number out
    vramguard: warning: most builds run attention on the CPU, many times slower, when `-ctk` and `-ctv` differ
    vramguard: needs 10.9 GiB (4.3 GiB weights + 3.1 GiB KV cache + 3.5 GiB to run); RTX 4060 has 7.7 GiB free
    vramguard:   KV cache  q8_0/f16 → q8_0    -ctk q8_0 -ctv q8_0 -fa on
    vramguard: now needs 7.4 GiB, all 33 layers on the GPU
    vramguard: running llama-server-qwen.sh as typed, unchecked: no argument names a model; if this script does, put vramguard inside it
    vramguard: warning: CUDA_VISIBLE_DEVICES=1 hides every GPU; the first is number 0
    ");
    assert!(!sandbox.path("started").exists());
}

#[test]
fn a_card_that_is_too_full_to_open_is_left_out() {
    let (mut sandbox, _) = machine(&["3090", "4060"], 7880);
    sandbox.hold(std::process::id(), 1, 7850);
    let run = sandbox.run("--dry-run llama-server -m m.gguf -c 8192 -ngl 99");
    assert_snapshot!(run.stdout, @"env CUDA_VISIBLE_DEVICES=GPU-51000000-0000-0000-0000-000000000000 llama-server -m m.gguf -c 8192 -ngl 99");
    assert_eq!(sandbox.run("check llama-server -m m.gguf -c 8192 -ngl 99 -dev CUDA0").status, Some(0));
}

#[test]
fn the_report_counts_what_is_used_and_says_what_is_held_back() {
    let said = |cards: &[&str], line: &str| machine(cards, 7880).0.run(&format!("--dry-run {line}")).stderr;
    let lines = [
        said(&["3090", "4060"], "llama-server -m m.gguf -c 4096 -ngl 99 -ts 1,0"),
        said(&["3090"], "--reserve 2G llama-server -m m.gguf -c 4096"),
        said(&["3090"], "--ram 32G llama-server -m m.gguf -c 4096 -dev none"),
    ];
    assert_snapshot!(lines.concat(), @"
    vramguard: fits: needs 5.9 GiB of 31.4 GiB free, all 33 layers on RTX 3090 (#0), context 4096
    vramguard: fits: needs 5.8 GiB of 21.7 GiB usable, all 33 layers on the GPU, context 4096
    vramguard: fits: needs 1005 MiB of RAM, of 32.0 GiB available, 4.6 GiB of weights mapped from disk, no GPU in use, context 4096
    ");
}
