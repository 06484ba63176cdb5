//! `vramguard man`.
