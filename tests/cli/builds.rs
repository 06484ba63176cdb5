//! What a build of llama-server is: its backend, its release, and the program behind a wrapper.

use std::env::consts::DLL_SUFFIX;
use std::os::unix::fs::symlink;

use serde_json::Value;

use crate::support::Sandbox;
use crate::support::gguf::Gguf;

/// A script that prints the help of this build.
fn help_of(build: impl std::fmt::Display) -> String {
    format!("cat '{}/tests/fixtures/llama-server/help-{build}.txt'", env!("CARGO_MANIFEST_DIR"))
}

/// An RTX 3090 and a Radeon, the 8B model as `m.gguf`, and a build with these backends.
fn machine(build: u32, backends: &[&str]) -> Sandbox {
    let mut sandbox = Sandbox::with_cards(&["3090"]);
    sandbox.write("root/dev/dri/renderD129", "");
    let uevent = "DRIVER=amdgpu\nPCI_SLOT_NAME=0000:03:00.0";
    for (file, text) in [("uevent", uevent), ("mem_info_vram_total", "17163091968"), ("mem_info_vram_used", "0")] {
        sandbox.write(format!("root/sys/class/drm/renderD129/device/{file}"), text);
    }
    let root = sandbox.path("root");
    sandbox.set("VRAMGUARD_SYSTEM_ROOT", root);
    Gguf::llama_8b().write(sandbox.path("m.gguf"));
    sandbox.script("bin/llama-server", &help_of(build));
    backends.iter().for_each(|name| drop(sandbox.write(format!("bin/libggml-{name}{DLL_SUFFIX}"), "")));
    sandbox
}

fn check(sandbox: &Sandbox, args: &str) -> Value {
    sandbox.run(&format!("check --format json {args}")).json()
}

fn gpus(sandbox: &Sandbox, flags: &str, figure: &str) -> Vec<Value> {
    let report = check(sandbox, &format!("llama-server -m m.gguf {flags}"));
    let gpus = report["asked"]["gpus"].as_array().unwrap_or_else(|| panic!("{report}"));
    gpus.iter().map(|gpu| gpu[figure].clone()).collect()
}

#[test]
fn the_builds_backend_decides_which_gpus_and_variables_count() {
    for (backends, variable, flags, names) in [
        (&["cuda"][..], "HIP_VISIBLE_DEVICES", "", &["RTX 3090"][..]),
        (&["hip"], "GGML_VK_VISIBLE_DEVICES", "", &["Radeon"]),
        (&["vulkan"], "CUDA_VISIBLE_DEVICES", "", &["RTX 3090", "Radeon"]),
        (&["vulkan"], "GGML_VK_VISIBLE_DEVICES", "", &["RTX 3090"]),
        (&["hip", "vulkan"], "UNRELATED", "", &["Radeon", "RTX 3090"]),
        (&["cuda", "hip"], "UNRELATED", "-dev ROCm0", &["Radeon"]),
    ] {
        assert_eq!(gpus(machine(11669, backends).set(variable, "0"), flags, "name"), names, "{backends:?} {variable}");
    }
}

#[test]
fn vulkan_pays_for_no_cuda_context() {
    assert_eq!(gpus(&machine(11669, &["vulkan"]), "", "runtime_bytes"), [256 << 20, 256 << 20]);
}

/// llama.cpp issue 22107: builds until April 2026 ran out of memory late in a long prompt.
#[test]
fn an_old_rocm_build_keeps_every_copy_of_a_quantised_cache_that_it_outgrows() {
    let compute = |build| {
        let bytes = gpus(&machine(build, &["hip"]), "-c 65536 -fa on -ctk q8_0 -ctv q8_0", "compute_bytes");
        bytes[0].as_u64().unwrap() >> 20
    };
    // The last copy is 256 MiB.
    assert!((20 * 256..22 * 256).contains(&(compute(8646) - compute(9222))));
    assert!(!machine(8646, &["hip"]).run("--dry-run llama-server -m m.gguf -c 131072 -ngl 99").stdout.contains("q8_0"));
}

#[test]
fn a_cache_that_sends_attention_to_the_cpu_draws_a_warning() {
    for (build, backend, types, warns) in [
        (7880, "cuda", "-ctk q5_1 -ctv q5_1", true),
        (7880, "cuda", "-ctk q4_0 -ctv q4_0", false),
        (7880, "vulkan", "-ctk q8_0 -ctv q4_1", false),
        (11669, "cuda", "-ctk q8_0 -ctv q4_1", false),
        (11669, "hip", "-ctk iq4_nl -ctv iq4_nl", true),
    ] {
        let run = machine(build, &[backend]).run(&format!("--dry-run llama-server -m m.gguf -c 4096 -fa on {types}"));
        assert_eq!(run.stderr.contains("run attention on the CPU"), warns, "{build} {backend} {types}");
    }
}

#[test]
fn a_gpu_that_may_spill_into_ram_is_left_to_do_so() {
    let verdict = |backend, value| {
        let mut sandbox = machine(11669, &[backend]);
        check(sandbox.set("GGML_CUDA_ENABLE_UNIFIED_MEMORY", value), "llama-server -m m.gguf -c 4096 -ngl 99")["verdict"].clone()
    };
    assert_eq!([verdict("cuda", "1"), verdict("cuda", "0"), verdict("vulkan", "1")], ["unknown", "fits", "fits"]);
}

#[test]
fn a_tool_that_cannot_start_is_judged_for_stated_vram_as_the_release_that_the_report_names() {
    let sandbox = machine(11669, &[]);
    for (tool, args, release) in
        [("llama-server", "-m m.gguf -c 4096", "build 11669"), ("koboldcpp", "m.gguf", "KoboldCpp 1.")]
    {
        sandbox.script(&format!("bin/{tool}"), "echo 'libcuda.so.1: cannot open shared object file' >&2; exit 127");
        let broken = check(&sandbox, &format!("--vram 24G {tool} {args}"));
        std::fs::remove_file(sandbox.path(format!("bin/{tool}"))).unwrap();
        for report in [broken, check(&sandbox, &format!("--vram 24G {tool} {args}"))] {
            assert_eq!(report["verdict"], "fits", "{report}");
            assert!(report["notes"].to_string().contains(release), "{report}");
        }
    }
}

#[test]
fn a_fork_is_judged_roughly_and_gets_none_of_upstreams_fitting_flags() {
    let sandbox = machine(11669, &["cuda"]);
    sandbox.script("bin/llama-server", &help_of("ik"));
    let report = check(&sandbox, "--vram 9G llama-server -m m.gguf -c 32768 -ngl 99");
    assert_eq!(
        report["command"].to_string(),
        r#"["llama-server","-m","m.gguf","-c","32768","-ngl","99","-ctk","q8_0","-ctv","q8_0"]"#
    );
    assert!(report["notes"].to_string().contains("a fork of llama.cpp"), "{report}");
}

#[test]
fn an_upgrade_is_seen_at_once_behind_any_wrapper() {
    let wrappers = [
        r#"exec /usr/bin/nice "$(dirname "$0")/llama-server.real" "$@""#,
        r#"exec /usr/bin/env llama-server.real "$@""#,
        r#"folder=$HOME/bin; "$folder/llama-server.real" "$@""#,
        // A version manager's link to itself.
        "",
    ];
    for wrapper in wrappers {
        let sandbox = machine(11669, &[]);
        if wrapper.is_empty() {
            std::fs::remove_file(sandbox.path("bin/llama-server")).unwrap();
            let manager = sandbox.script("manager", r#"exec "$(cat "$HOME/chosen")" "$@""#);
            sandbox.write("chosen", "llama-server.real");
            symlink(manager, sandbox.path("bin/llama-server")).unwrap();
        } else {
            sandbox.script("bin/llama-server", wrapper);
        }
        for (build, context) in [(6800, 4096), (11669, 131_072)] {
            sandbox.script("bin/llama-server.real", &help_of(build));
            assert_eq!(check(&sandbox, "llama-server -m m.gguf")["asked"]["context"], context, "{wrapper}");
        }
    }
}
