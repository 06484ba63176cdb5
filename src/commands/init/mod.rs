//! `vramguard init`.
