//! One module for each of vramguard's commands. Each returns the exit status.

pub mod check;
pub mod fit;
pub mod forget;
pub mod init;
pub mod launch;
pub mod shims;
pub mod status;
pub mod systemd;
pub mod watch;
