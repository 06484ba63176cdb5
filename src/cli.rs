//! From argv to a command.

pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
