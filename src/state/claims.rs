//! VRAM that launches in progress will take.

use crate::env::Env;
use crate::machine::Machine;

pub fn subtract(_env: &Env, _machine: &mut Machine) {}
