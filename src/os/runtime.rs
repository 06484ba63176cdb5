//! Folders for what matters only while processes run.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use nix::unistd::geteuid;

use crate::env::Env;

/// Those that exist and are ours: anyone could have made one of that name under /tmp.
pub fn runtime_folders(env: &Env) -> Vec<PathBuf> {
    candidates(env).filter(|folder| is_ours(folder.symlink_metadata())).collect()
}

/// The one to write in.
pub fn make_runtime_folder(env: &Env) -> Option<PathBuf> {
    let _ = candidates(env).next().map(|folder| DirBuilder::new().mode(0o700).create(folder));
    runtime_folders(env).into_iter().next()
}

/// The login's, if there is one, and then the one for a process that started before any login.
fn candidates(env: &Env) -> impl Iterator<Item = PathBuf> {
    let absolute = |name| env.path(name).filter(|path| path.is_absolute());
    // cron and `su` leave the variable unset or another user's, and their launches should still meet a login's.
    let mut logins = absolute("XDG_RUNTIME_DIR").into_iter().chain([format!("/run/user/{}", geteuid()).into()]);
    let login = logins.find(|folder| is_ours(folder.metadata())).map(|folder| folder.join("vramguard"));
    login.into_iter().chain([absolute("TMPDIR").unwrap_or("/tmp".into()).join(format!("vramguard-{}", geteuid()))])
}

fn is_ours(folder: io::Result<fs::Metadata>) -> bool {
    folder.is_ok_and(|found| found.is_dir() && found.uid() == geteuid().as_raw())
}
