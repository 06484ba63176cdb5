//! The real binary, run as a user would, against fake tools and simulated GPUs. One crate, so it links once.

mod alerts;
mod check;
mod config;
mod estimate;
mod harmless;
mod hub;
mod kobold;
mod launch;
mod learning;
mod llama;
mod lm_studio;
mod machine;
mod ollama;
mod properties;
mod recovery;
mod secrets;
mod sharing;
mod shells;
mod status;
mod structure;
mod supervision;
mod support;
mod systemd;
mod vllm;
mod watch;
mod watch_faults;
