//! Which of a file's entries can be running at the same time.

pub enum Together {
    /// By its place among the entries.
    One(usize),
    All(Vec<Self>),
    OneOf(Vec<Self>),
}

/// Each runs alone.
impl Default for Together {
    fn default() -> Self {
        Self::OneOf(Vec::new())
    }
}

impl Together {
    /// The most that can be held of a device while `entry` runs, given what each entry `holds` of it.
    pub fn held_with(&self, entry: usize, holds: &[u64]) -> u64 {
        match self.most(entry, holds) {
            (true, bytes) => bytes,
            (false, _) => holds[entry],
        }
    }

    /// Whether `entry` is part of it, and the bytes of the fullest choice, with `entry` if it is.
    fn most(&self, entry: usize, holds: &[u64]) -> (bool, u64) {
        match self {
            Self::One(place) => (*place == entry, holds[*place]),
            Self::OneOf(parts) => parts.iter().map(|part| part.most(entry, holds)).max().unwrap_or_default(),
            Self::All(parts) => (parts.iter().map(|part| part.most(entry, holds)))
                .fold((false, 0), |all, part| (all.0 || part.0, all.1.saturating_add(part.1))),
        }
    }
}
