//! `vramguard shims`.
