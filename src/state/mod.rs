//! What outlives a launch: claims on VRAM, running servers, and learned shortfalls.

pub mod claims;
pub mod learned;
