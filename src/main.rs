fn main() -> std::process::ExitCode {
    vramguard::cli::main()
}
