//! Processes, and who started whom.

use super::system;

/// Far deeper than any real tree. It ends a walk that reused pids have turned into a circle.
const MAX_DEPTH: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    /// Tells it from a later process with the same pid. An `exec` does not change it.
    pub started: u64,
    /// It only waits to be reaped.
    pub ended: bool,
}

impl Process {
    pub fn find(pid: u32) -> Option<Self> {
        system::process(pid)
    }

    /// Whether `pid` is `ancestor` or one of its descendants.
    pub fn descends_from(pid: u32, ancestor: u32) -> bool {
        let lineage = std::iter::successors(Some(pid), |&pid| Some(Self::find(pid)?.parent));
        lineage.take(MAX_DEPTH).any(|pid| pid == ancestor)
    }

    /// Our descendants, without the `spared` and theirs.
    pub fn descendants(spared: &[u32]) -> Vec<u32> {
        let mut others = system::processes();
        others.retain(|process| !spared.contains(&process.pid));
        let mut family = vec![std::process::id()];
        let mut next = 0;
        while let Some(&parent) = family.get(next) {
            family.extend(others.extract_if(.., |process| process.parent == parent).map(|process| process.pid));
            next += 1;
        }
        family.split_off(1)
    }
}
