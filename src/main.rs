// The unwinder is linked in, since loading libgcc_s would cost each command through a shim a tenth of a millisecond.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}

fn main() {
    vramguard::main()
}
