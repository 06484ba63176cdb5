//! Reading the machine: NVIDIA through the simulated NVML, and the rest from trees laid out as the kernel's are.

use std::fs;
use std::os::unix::fs::symlink;

use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::support::fake_tool::FakeTool;
use crate::support::gguf::Gguf;
use crate::support::{Sandbox, compile_c};

pub const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Gives the sandbox a `/proc`, `/sys` and `/dev` of its own, with 24 of 32 GiB of RAM available.
pub fn with_tree(mut sandbox: Sandbox) -> Sandbox {
    sandbox.write("root/proc/meminfo", "MemTotal:       33554432 kB\nMemFree: 1 kB\nMemAvailable:   25165824 kB\n");
    let root = sandbox.path("root");
    sandbox.set("VRAMGUARD_SYSTEM_ROOT", root).unset("VRAMGUARD_RAM");
    sandbox
}

pub fn add_process(sandbox: &Sandbox, pid: u32, parent: u32, command: &str) {
    let name = command.split(' ').next().unwrap().rsplit('/').next().unwrap();
    sandbox.write(format!("root/proc/{pid}/comm"), format!("{name:.15}\n"));
    sandbox.write(format!("root/proc/{pid}/cmdline"), command.replace(' ', "\0") + "\0");
    sandbox.write(format!("root/proc/{pid}/stat"), format!("{pid} (a) b) S {parent}{}\n", " 0".repeat(50)));
}

/// Simulated cards behind a driver with one of the quirks in `quirks.c`.
pub fn quirky(cards: &[&str], quirk: &str) -> Sandbox {
    let mut sandbox = with_tree(Sandbox::with_cards(cards));
    let library = sandbox.path("sim/libnvidia-ml.so.1");
    fs::remove_file(&library).unwrap();
    symlink(compile_c("tests/fixtures/nvml/quirks.c", &["-shared", "-fPIC", "-pthread"]), library).unwrap();
    sandbox.set("NVML_QUIRK", quirk);
    sandbox
}

/// Returns the device's folder.
fn add_node(sandbox: &Sandbox, minor: u32, driver: &str, pci: &str) -> String {
    let device = format!("root/sys/class/drm/renderD{minor}/device");
    sandbox.write(format!("root/dev/dri/renderD{minor}"), "");
    sandbox.write(format!("{device}/uevent"), format!("DRIVER={driver}\nPCI_CLASS=30000\nPCI_SLOT_NAME={pci}\n"));
    device
}

/// `mib` is the total and used VRAM, then the same for GTT.
fn add_radeon(sandbox: &Sandbox, minor: u32, pci: &str, rocm_node: u32, mib: [u64; 4]) -> String {
    let device = add_node(sandbox, minor, "amdgpu", pci);
    for (name, mib) in ["vram_total", "vram_used", "gtt_total", "gtt_used"].into_iter().zip(mib) {
        sandbox.write(format!("{device}/mem_info_{name}"), format!("{}\n", mib * MIB));
    }
    let properties = format!("cpu_cores_count 0\ndrm_render_minor {minor}\n");
    sandbox.write(format!("root/sys/class/kfd/kfd/topology/nodes/{rocm_node}/properties"), properties);
    device
}

fn add_card(sandbox: &Sandbox) -> String {
    let device = add_radeon(sandbox, 129, "0000:03:00.0", 2, [24560, 1400, 16000, 90]);
    sandbox.write(format!("{device}/device"), "0x744c\n");
    sandbox.write(format!("{device}/revision"), "0xc8\n");
    let table = "# List\n1.0.0\n744C,\tCC,\tAMD Radeon RX 7900 XT\n744C,\tC8,\tAMD Radeon RX 7900 XTX\n";
    sandbox.write("root/usr/share/libdrm/amdgpu.ids", table);
    device
}

pub fn add_apu(sandbox: &Sandbox, vram: u64, gtt: u64) {
    let device = add_radeon(sandbox, 128, "0000:c5:00.0", 1, [vram, 300, gtt, 1024]);
    sandbox.write(format!("{device}/hwmon/hwmon4/in1_label"), "vddnb\n");
}

fn add_handle(sandbox: &Sandbox, pid: u32, fd: u32, pci: &str, fields: &str) {
    sandbox.write(format!("root/proc/{pid}/fdinfo/{fd}"), format!("pos:\t0\ndrm-pdev:\t{pci}\n{fields}\n"));
    fs::create_dir_all(sandbox.path(format!("root/proc/{pid}/fd"))).unwrap();
    symlink("/dev/dri/renderD129", sandbox.path(format!("root/proc/{pid}/fd/{fd}"))).unwrap();
}

fn status(sandbox: &Sandbox) -> Value {
    sandbox.run("status --format json").json()
}

fn check(sandbox: &Sandbox, options: &str) -> Value {
    Gguf::qwen_half_b().write(sandbox.path("m.gguf"));
    sandbox.run(&format!("check --format json {options} llama-server -m m.gguf -c 4096 -ngl 99")).json()
}

/// The name and free MiB of each GPU that llama-server would use.
fn used_gpus(sandbox: &Sandbox) -> String {
    let verdict = check(sandbox, "");
    let show = |gpu: &Value| format!("{} {}", gpu["name"].as_str().unwrap(), gpu["free_bytes"].as_u64().unwrap() / MIB);
    verdict["asked"]["gpus"]
        .as_array()
        .unwrap_or_else(|| panic!("{verdict}"))
        .iter()
        .map(show)
        .collect::<Vec<_>>()
        .join(", ")
}

/// Launches through the guard, checks that the tool ran as typed, and returns what the guard said.
fn launch_unchanged(mut sandbox: Sandbox) -> String {
    let tool = FakeTool::install(&mut sandbox, "llama-server");
    Gguf::qwen_half_b().write(sandbox.path("m.gguf"));
    let run = sandbox.run("llama-server -m m.gguf -c 4096 -ngl 99");
    assert_eq!((run.status, tool.runs()), (Some(0), vec!["-m m.gguf -c 4096 -ngl 99".into()]), "{run}");
    run.stderr
}

#[test]
fn cudas_variables_choose_and_order_the_cards() {
    let mut sandbox = quirky(&["4060", "3090"], "");
    sandbox.hold(4121, 0, 1000);
    assert_eq!(used_gpus(&sandbox), "RTX 3090 24256, RTX 4060 6932");
    assert_eq!(used_gpus(sandbox.set("CUDA_VISIBLE_DEVICES", "1")), "RTX 4060 6932");
    assert_eq!(used_gpus(sandbox.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID")), "RTX 3090 24256");
    assert_eq!(used_gpus(sandbox.set("CUDA_VISIBLE_DEVICES", "GPU-51000000")), "RTX 4060 6932");
    assert_eq!(used_gpus(sandbox.set("CUDA_VISIBLE_DEVICES", "")), "");
}

#[test]
fn another_jobs_card_is_passed_over() {
    assert_eq!(used_gpus(&quirky(&["3090", "4060"], "forbidden")), "RTX 4060 7932");
}

#[test]
fn a_divided_card_is_read_by_its_instances() {
    let mut sandbox = quirky(&[], "mig");
    let cards =
        ["81559 480 0 90 132 NVIDIA H100", "9984 0 0 90 16 NVIDIA H100 MIG 1g", "40448 0 0 90 60 NVIDIA H100 MIG 3g"];
    sandbox.write("sim/gpus", cards.join("\n"));
    assert_eq!(used_gpus(&sandbox), "H100 MIG 1g 9984");
    assert_eq!(used_gpus(sandbox.set("CUDA_VISIBLE_DEVICES", "MIG-51000002")), "H100 MIG 3g 40448");
}

#[test]
fn only_a_board_known_to_share_ram_is_given_it() {
    let sandbox = quirky(&["4060"], "no-memory");
    assert_eq!(check(&sandbox, "")["verdict"], "unknown");
    sandbox.write("sim/gpus", "0 0 0 121 48 NVIDIA GB10\n");
    assert_eq!(used_gpus(&sandbox), "GB10 24576");
    assert_eq!(status(&sandbox)["gpus"][0]["shares_ram"], true);
}

#[test]
fn wsl2_draws_a_warning_even_when_the_command_fits() {
    let sandbox = quirky(&["4060"], "no-sizes");
    sandbox.write("root/dev/dxg", "");
    assert!(launch_unchanged(sandbox).contains("Windows spills a full GPU to shared memory"));
}

#[test]
fn the_driver_is_shut_down_before_the_tool_starts() {
    assert!(launch_unchanged(quirky(&["4060"], "traced")).starts_with("shut down\n"));
}

#[test]
fn a_driver_that_hangs_does_not_stop_the_launch() {
    assert_snapshot!(launch_unchanged(quirky(&["4060"], "hang")), @"vramguard: running llama-server as typed, unchecked: the GPU driver did not answer within 8 s; `--vram SIZE` says what is free");
}

#[test]
fn a_broken_driver_does_not_stop_the_launch() {
    assert_snapshot!(launch_unchanged(quirky(&["4060"], "mismatch")), @"vramguard: running llama-server as typed, unchecked: the NVIDIA driver was updated, and needs a reboot; `--vram SIZE` says what is free");
    assert_snapshot!(launch_unchanged(quirky(&[], "")), @"vramguard: running llama-server as typed, unchecked: the NVIDIA driver is installed but not running; `--vram SIZE` says what is free");
    let damaged = with_tree(Sandbox::with_cards(&[]));
    fs::remove_file(damaged.path("sim/libnvidia-ml.so.1")).unwrap();
    damaged.write("sim/libnvidia-ml.so.1", "damaged");
    assert_snapshot!(launch_unchanged(damaged), @"vramguard: running llama-server as typed, unchecked: cannot load NVIDIA's driver library: ~/sim/libnvidia-ml.so.1: file too short; `--vram SIZE` says what is free");
}

#[test]
fn stated_vram_needs_no_driver_and_no_ram() {
    let sandbox = quirky(&["4060"], "hang");
    sandbox.write("root/proc/meminfo", "MemTotal: 1024 kB\nMemAvailable: 1024 kB\n");
    let verdict = check(&sandbox, "--vram 8G,4G");
    assert_eq!((&verdict["verdict"], &verdict["asked"]["gpus"][1]["free_bytes"]), (&json!("fits"), &json!(4 * GIB)));
    assert_eq!(check(&sandbox, "--vram 8G --ram 1M")["verdict"], "refused");
}

#[test]
fn a_gpu_that_cannot_be_read_is_not_taken_for_none() {
    let sandbox = with_tree(Sandbox::new());
    add_node(&sandbox, 128, "i915", "0000:00:02.0");
    assert_eq!(used_gpus(&sandbox), "");
    add_node(&sandbox, 129, "xe", "0000:03:00.0");
    assert_snapshot!(sandbox.run("status"), @"
    exit 4
    --- stderr
    vramguard: the xe driver does not report the free memory of the Intel GPU at 0000:03:00.0
    vramguard: hint: launches go unchecked unless `--vram SIZE` or VRAMGUARD_VRAM says what is free
    ");
    sandbox.write("root/dev/nvidiactl", "");
    assert_snapshot!(sandbox.run("status"), @"
    exit 4
    --- stderr
    vramguard: there is a GPU (/dev/nvidiactl), but no libnvidia-ml.so.1 to read it with
    vramguard: hint: launches go unchecked unless `--vram SIZE` or VRAMGUARD_VRAM says what is free
    ");
}

#[test]
fn an_amd_card_is_read_with_its_holders() {
    let sandbox = with_tree(Sandbox::new());
    let device = add_card(&sandbox);
    add_process(&sandbox, 700, 1, "/usr/bin/firefox");
    add_process(&sandbox, 701, 700, "/usr/bin/firefox -contentproc");
    add_process(&sandbox, 800, 1, "/usr/bin/gnome-shell");
    let pci = "0000:03:00.0";
    for (pid, fd) in [(700, 8), (700, 9), (701, 8)] {
        add_handle(&sandbox, pid, fd, pci, "drm-client-id:\t5\ndrm-memory-vram:\t900 MiB\ndrm-resident-vram:\t900 MiB");
    }
    add_handle(&sandbox, 700, 10, pci, "drm-client-id:\t6\ndrm-resident-vram:\t104857600");
    add_handle(&sandbox, 800, 8, pci, "drm-client-id:\t7\ndrm-memory-vram:\t307200 KiB\ndrm-memory-gtt:\t2048 KiB");
    add_handle(&sandbox, 800, 9, "0000:c5:00.0", "drm-client-id:\t8\ndrm-memory-vram:\t1 MiB");
    assert_snapshot!(sandbox.run("status"), @"
    exit 0
    --- stdout
    GPU 0: Radeon RX 7900 XTX
      [██░░░░░░░░░░░░░░░░░░░░░░░░░░░░] 6%  1.4 GiB of 24.0 GiB used, 22.6 GiB free
       1000 MiB  firefox (pid 700)      close it to free this
        300 MiB  gnome-shell (pid 800)  draws the desktop: leave it
        100 MiB  held by no visible process

    RAM: 24.0 GiB of 32.0 GiB available
    ");
    sandbox.write(format!("{device}/mem_info_vram_used"), u64::MAX.to_string());
    assert_snapshot!(sandbox.run("status"), @"
    exit 4
    --- stderr
    vramguard: cannot read the AMD GPU at 0000:03:00.0: its mem_info_vram_used is missing or holds no number
    vramguard: hint: launches go unchecked unless `--vram SIZE` or VRAMGUARD_VRAM says what is free
    ");
}

#[test]
fn an_apu_borrows_ram_unless_more_is_set_aside_for_it() {
    let sandbox = with_tree(Sandbox::new());
    for (vram, gtt, free, shares_ram) in
        [(4096, 14000, 12976, true), (512, 30000, 24576, true), (98304, 16000, 98004, false)]
    {
        add_apu(&sandbox, vram, gtt);
        let gpu = &status(&sandbox)["gpus"][0];
        assert_eq!((&gpu["free_bytes"], &gpu["shares_ram"]), (&json!(free * MIB), &json!(shares_ram)));
    }
}

#[test]
fn a_small_card_beside_much_ram_is_no_apu() {
    let sandbox = with_tree(Sandbox::new());
    add_radeon(&sandbox, 128, "0000:01:00.0", 1, [4096, 96, 32000, 0]);
    assert_eq!(used_gpus(&sandbox), "Radeon 4000");
}

#[test]
fn on_a_mixed_machine_a_tool_gets_one_make() {
    let mut sandbox = with_tree(Sandbox::with_cards(&["4060"]));
    add_card(&sandbox);
    add_apu(&sandbox, 512, 16000);
    assert_eq!(status(&sandbox)["gpus"].as_array().unwrap().len(), 3);
    assert_eq!(used_gpus(&sandbox), "RTX 4060 7932");
    assert_eq!(used_gpus(sandbox.set("GGML_VK_VISIBLE_DEVICES", "1,0")), "Radeon RX 7900 XTX 23160, RTX 4060 7932");
    sandbox.unset("GGML_VK_VISIBLE_DEVICES");
    assert_eq!(used_gpus(sandbox.set("HIP_VISIBLE_DEVICES", "0")), "Radeon APU 14976");
    // With the NVIDIA card taken out, and its driver left behind.
    sandbox.unset("HIP_VISIBLE_DEVICES").write("sim/gpus", "");
    assert_eq!(used_gpus(&sandbox), "Radeon RX 7900 XTX 23160");
}

#[test]
fn a_container_has_only_the_cards_that_it_was_given() {
    let sandbox = with_tree(Sandbox::new());
    add_card(&sandbox);
    fs::remove_dir_all(sandbox.path("root/dev/dri")).unwrap();
    assert_eq!(used_gpus(&sandbox), "");
}

#[test]
fn ram_stays_within_every_enclosing_cgroup_and_page_cache_yields() {
    let sandbox = with_tree(Sandbox::new());
    let ram = |total: u64, available: u64| json!({ "total_bytes": total * GIB, "available_bytes": available * GIB });
    let write = |file: &str, text: String| sandbox.write(format!("root/sys/fs/cgroup/{file}"), text + "\n");
    sandbox.write("root/proc/self/cgroup", "0::/user.slice/llm.service\n");
    write("user.slice/llm.service/memory.max", "max".into());
    assert_eq!(status(&sandbox)["ram"], ram(32, 24));
    write("user.slice/memory.max", (8 * GIB).to_string());
    write("user.slice/memory.current", (7 * GIB).to_string());
    write("user.slice/memory.stat", format!("anon {}\ninactive_file {}\nactive_file {GIB}", 2 * GIB, 4 * GIB));
    assert_eq!(status(&sandbox)["ram"], ram(8, 6));

    // Version 1, in a container that is told its path on the host.
    sandbox.write("root/proc/self/cgroup", "5:cpu,cpuacct:/\n4:memory:/docker/f00d\n");
    write("memory/memory.limit_in_bytes", (4 * GIB).to_string());
    write("memory/memory.usage_in_bytes", (3 * GIB).to_string());
    write("memory/memory.stat", format!("inactive_file 0\ntotal_inactive_file {}", 2 * GIB));
    assert_eq!(status(&sandbox)["ram"], ram(4, 3));
}
