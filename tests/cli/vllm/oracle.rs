//! The estimate against vLLM's own model classes and cache planner.

use serde_json::Value;

use super::checkpoint::{Checkpoint, asked, fixture, install, per_gpu};
use crate::support::Sandbox;

#[test]
fn caches_and_weights_are_within_one_percent_of_the_real_planner() {
    let sandbox = Sandbox::new();
    install(&sandbox, "0.33.0");
    let mut misses = Vec::new();
    for line in fixture("planner.jsonl").lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let [model, flags] = ["model", "flags"].map(|key| case[key].as_str().unwrap());
        let stages = case["answer"]["stages"].as_array().unwrap();
        let ways = |flag| flags.split(' ').skip_while(|&word| word != flag).nth(1).map_or(1, |n| n.parse().unwrap());
        let tensor: usize = ways("-tp");
        Checkpoint::named(model).write(&sandbox, model);
        // With graphs, a recurrent model needs more blocks than the planner asks for.
        let ours = asked(&sandbox, tensor * stages.len() * ways("-dp"), &format!("{model} {flags} --enforce-eager"));

        assert_eq!(ours["context"], case["answer"]["length"], "{line}");
        let mut compare = |field, theirs: &dyn Fn(&Value) -> u64| {
            for (gpu, ours) in per_gpu(&ours, field).into_iter().enumerate() {
                let theirs = theirs(&stages[gpu / tensor % stages.len()]);
                if ours.abs_diff(theirs) > theirs / 100 {
                    misses.push(format!("{model} {flags}: GPU {gpu} has {field} {ours}, and vLLM says {theirs}"));
                }
            }
        };
        compare("kv_bytes", &|stage| stage["request"].as_u64().unwrap() + stage["block"].as_u64().unwrap());
        if Checkpoint::WITH_TENSORS.contains(&model) {
            compare("weights_bytes", &|stage| stage["weights"].as_u64().unwrap());
        }
    }
    assert!(misses.is_empty(), "{misses:#?}");
}
