//! Finds the tensors that override patterns pick, within a bound on the work.
//!
//! A pattern's size says little about its cost, so each runs as a lazy DFA and pays for the steps that it takes.

use std::collections::HashSet;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use regex_automata::Input;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson::{Compiler, Config, WhichCaptures};
use regex_automata::util::syntax;

use crate::estimate::ggml::Tensors;
use crate::model::Model;

const MOST_PATTERNS: usize = 1024;
const PATTERN_BYTES: usize = 16 << 10;
/// Bytes to compile a pattern in. Each costs a step.
const FIRST_ROOM: usize = 16 << 10;
const MOST_ROOM: usize = 1 << 20;
const NESTING: u32 = 32;

/// Work is counted in steps: the time to follow one byte of a name along a known transition.
const MOST_STEPS: usize = 50_000_000;
const STEPS_PER_PATTERN_BYTE: usize = 64;
const STEPS_PER_NAME: usize = 8;
/// A new transition may visit all of the compiled pattern.
const COMPILED_BYTES_PER_STEP: usize = 12;

/// The patterns for one model, taken in order of precedence.
pub struct Patterns<'a> {
    /// The names that no pattern has picked yet.
    names: Vec<&'a str>,
    count: usize,
    steps_left: usize,
}

impl<'a> Patterns<'a> {
    pub fn over(model: &'a Model) -> Self {
        Self {
            names: model.tensors.iter().map(|tensor| tensor.name.as_str()).collect(),
            count: 0,
            steps_left: MOST_STEPS,
        }
    }

    /// The tensors that this pattern is the first to match. `origin` says where it was given.
    pub fn pick(&mut self, pattern: &str, origin: &str) -> Result<Tensors> {
        self.count += 1;
        ensure!(self.count <= MOST_PATTERNS, "{origin} has more than {MOST_PATTERNS} patterns");
        ensure!(pattern.len() <= PATTERN_BYTES, "a pattern of {origin} is longer than {PATTERN_BYTES} bytes");
        let dfa =
            self.compile(pattern).with_context(|| format!("the pattern `{pattern}` of {origin} cannot be read"))?;
        let picked = dfa.and_then(|dfa| self.sift(&dfa));
        picked.with_context(|| format!("the patterns of {origin} take too much work to match"))
    }

    /// Over bytes, as llama.cpp's `std::regex` is. `None`, here and below: the work ran out.
    fn compile(&mut self, pattern: &str) -> Result<Option<DFA>> {
        let parsed = syntax::parse_with(pattern, &syntax::Config::new().unicode(false).utf8(false).nest_limit(NESTING));
        // The lines before the cause draw the pattern.
        let parsed =
            parsed.map_err(|error| anyhow!("{}", error.to_string().rsplit("error: ").next().unwrap_or_default()))?;
        // Empty groups cost work but leave no trace in the result, so a pattern pays for the room that it was given.
        let mut room = FIRST_ROOM;
        while self.spend(room + pattern.len() * STEPS_PER_PATTERN_BYTE).is_some() {
            let config = Config::new().utf8(false).which_captures(WhichCaptures::None).nfa_size_limit(Some(room));
            match Compiler::new().configure(config).build_from_hir(&parsed) {
                Err(error) if error.size_limit().is_some() && room < MOST_ROOM => room *= 4,
                nfa => return Ok(Some(DFA::builder().build_from_nfa(nfa?)?)),
            }
        }
        Ok(None)
    }

    fn sift(&mut self, dfa: &DFA) -> Option<Tensors> {
        let (mut cache, mut picked) = (dfa.create_cache(), HashSet::new());
        for name in std::mem::take(&mut self.names) {
            if self.matches(dfa, &mut cache, name)? {
                picked.insert(name.to_owned());
            } else {
                self.names.push(name);
            }
        }
        Some(Tensors::Named(Rc::new(picked)))
    }

    fn matches(&mut self, dfa: &DFA, cache: &mut Cache, name: &str) -> Option<bool> {
        self.spend(STEPS_PER_NAME + name.len())?;
        let mut state = dfa.start_state_forward(cache, &Input::new(name)).ok()?;
        for byte in name.bytes() {
            if state.is_tagged() {
                break;
            }
            let mut next = dfa.next_state_untagged(cache, state, byte);
            if next.is_unknown() {
                self.spend(dfa.get_nfa().memory_usage() / COMPILED_BYTES_PER_STEP)?;
                next = dfa.next_state(cache, state, byte).ok()?;
            }
            state = next;
        }
        // A match shows one byte late.
        Some(state.is_match() || dfa.next_eoi_state(cache, state).ok()?.is_match())
    }

    fn spend(&mut self, steps: usize) -> Option<()> {
        self.steps_left = self.steps_left.checked_sub(steps)?;
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 2000 tensors in 100 blocks.
    fn names() -> Vec<String> {
        let parts = "attn_norm attn_q attn_k attn_v attn_q_a attn_q_b attn_kv_a_mqa attn_q_norm attn_k_norm attn_output
            post_attention_norm ffn_norm ffn_gate_inp exp_probs_b ffn_up_exps ffn_down_exps ffn_gate_exps ffn_up_shexp
            ffn_down_shexp ffn_gate_shexp";
        (0..100)
            .flat_map(|block| parts.split_whitespace().map(move |part| format!("blk.{block}.{part}.weight")))
            .collect()
    }

    /// How many tensors each pattern picks.
    fn picked(
        names: &[String],
        patterns: impl IntoIterator<Item = impl AsRef<str>>,
        steps_left: usize,
    ) -> Result<Vec<usize>> {
        let mut all = Patterns { names: names.iter().map(String::as_str).collect(), count: 0, steps_left };
        let count = |tensors| if let Tensors::Named(names) = tensors { names.len() } else { unreachable!() };
        patterns.into_iter().map(|pattern| all.pick(pattern.as_ref(), "`-ot`").map(count)).collect()
    }

    #[test]
    fn a_pattern_picks_what_another_engine_finds() {
        let names = names();
        for pattern in [
            "",
            "exps",
            "^blk",
            "^exps",
            "t$",
            "norm$",
            r"\b7\b",
            r"[^\s\S]",
            r"blk\.[1-3]?\d\.ffn_.*_exps\.",
            r"\.(6|[0-9]{2,})\.ffn\_(?:up|down)\w+?s",
            "([0-9]+).ffn_[[:alpha:]]+_exps.|é",
        ] {
            let other = regex_lite::Regex::new(pattern).unwrap();
            let expected = names.iter().filter(|name| other.is_match(name)).count();
            assert_eq!(picked(&names, [pattern], MOST_STEPS).unwrap(), [expected], "{pattern}");
        }
        assert_eq!(picked(&names, ["up_exps", "exps", "down_exps"], MOST_STEPS).unwrap(), [100, 200, 0]);
    }

    #[test]
    fn the_longest_real_commands_are_far_within_the_limit() {
        let others =
            |block| (0..200).step_by(2).map(|n| (100 + n).to_string()).fold(block, |all, n| format!("{all}|{n}"));
        let one_block = (0..100).map(|block| format!(r"blk\.{block}\.ffn_.*_exps")).collect::<Vec<_>>();
        let hundred_blocks =
            (0..100).map(|block| format!(r"blk\.({})\.ffn_(up|down|gate)_exps", others(block.to_string())));
        for patterns in [one_block, hundred_blocks.collect()] {
            assert_eq!(picked(&names(), patterns, MOST_STEPS / 3).unwrap(), [3; 100]);
        }
    }

    #[test]
    fn the_work_of_all_patterns_is_bounded_together() {
        // A smaller budget keeps a debug build quick.
        let steps = MOST_STEPS / 20;
        let long_names: Vec<_> = (0..4096).map(|number| format!("{number:0256}")).collect();
        for (names, pattern, count) in [
            (names(), "(.?){1000}(.*){1000}Z".into(), 100),
            (names(), "(.?){3000}[a-m].{20}[n-z].{20}Z".into(), 1),
            (Vec::new(), "Z{20000}".into(), 100),
            (Vec::new(), "(Z){0}".repeat(2000), 100),
            (Vec::new(), format!("({}Z){{500}}", "()".repeat(50)), 10),
            (long_names, "Z".into(), 100),
        ] {
            assert_eq!(picked(&names[..names.len().min(1)], [&pattern], steps).unwrap(), [0]);
            let refusal = picked(&names, vec![&pattern; count], steps).unwrap_err();
            assert_eq!(refusal.to_string(), "the patterns of `-ot` take too much work to match");
        }
    }
}
