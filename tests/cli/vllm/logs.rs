//! The estimate against what real GPUs logged as vLLM started. `--nocapture` shows every row and the sums.

use serde::Deserialize;
use serde_json::Value;

use super::checkpoint::{Checkpoint, fixture, install, per_gpu};
use crate::support::Sandbox;

const GIB: f64 = (1u64 << 30) as f64;

/// As the simulator takes them. The total less the reserved is what the logs call the card's total.
const CARDS: [(&str, &str); 9] = [
    ("l4", "23034 472 192 89 58 NVIDIA L4"),
    ("24g", "24576 410 264 86 82 NVIDIA card of 24 GB"),
    ("4090", "24564 346 416 89 128 NVIDIA GeForce RTX 4090"),
    ("t4", "15360 448 104 75 40 Tesla T4"),
    ("a100-40g", "40960 520 416 80 108 NVIDIA A100-SXM4-40GB"),
    ("a100-80g", "81920 768 416 80 108 NVIDIA A100-SXM4-80GB"),
    ("h100", "81559 468 520 90 132 NVIDIA H100 80GB HBM3"),
    ("h200", "143771 614 520 90 132 NVIDIA H200"),
    ("pro6000", "97887 638 555 120 188 NVIDIA RTX PRO 6000 Blackwell"),
];

#[derive(Deserialize)]
struct Launch {
    model: String,
    shape: String,
    release: String,
    card: String,
    flags: String,
    outcome: String,
    /// On the first GPU.
    pool_gib: Option<f64>,
    tokens: Option<f64>,
    /// On the second GPU, where another process held some of it.
    free_gib: Option<f64>,
    #[serde(default)]
    late: bool,
}

impl Launch {
    fn check(&self) -> Value {
        let ways =
            |flag| self.flags.split(' ').skip_while(|&word| word != flag).nth(1).map_or(1, |n| n.parse().unwrap());
        let card = CARDS.iter().find(|card| card.0 == self.card).unwrap().1;
        let mut sandbox = Sandbox::with_cards(&[]);
        sandbox.write("sim/gpus", format!("{card}\n").repeat(ways("-tp") * ways("-pp")));
        if let Some(free) = self.free_gib {
            sandbox.hold(1, 1, ((79.19 - free) * 1024.0) as u64);
        }
        install(&sandbox, &self.release);
        Checkpoint::published(&self.shape).write(&sandbox, "m");
        sandbox.run(&format!("check --format json --ram 1T vllm serve m {}", self.flags)).json()
    }
}

/// Returns the launches that ran out of memory and are not flagged.
#[expect(clippy::print_stdout, reason = "with --nocapture, this prints the figures of docs/vllm.md")]
fn compare(held_out: bool) -> Vec<String> {
    let (held, rows) = (fixture("logs/held-out.txt"), fixture("logs/launches.jsonl"));
    let launches = rows.lines().map(|line| serde_json::from_str::<Launch>(line).unwrap());
    let (mut errors, mut started, mut passed, mut failed) = (Vec::new(), 0, 0, 0);
    let mut missed = Vec::new();
    let is_held = |launch: &Launch| launch.late || held.lines().any(|name| name == launch.model.to_lowercase());
    for launch in launches.filter(|launch| is_held(launch) == held_out) {
        let report = launch.check();
        let (asked, verdict) = (&report["asked"], report["verdict"].as_str().unwrap());
        let row = format!(
            "{} {} {} {}: {}, {verdict}",
            launch.release, launch.card, launch.shape, launch.flags, launch.outcome
        );
        match launch.outcome.as_str() {
            "started" => (started, passed) = (started + 1, passed + usize::from(verdict == "fits")),
            "rejected" => assert_eq!(verdict, "refused", "{row}"),
            _ => {
                missed.extend((!matches!(verdict, "adjusted" | "refused")).then(|| row.clone()));
                failed += 1;
            }
        }
        let Some(logged) = launch.pool_gib else { continue };
        let pools = per_gpu(asked, "cache_pool_bytes");
        let error = pools[0] as f64 / GIB - logged.max(0.0);
        println!("{error:+.2} {row}");
        errors.push(error);

        // Older releases log tokens without regard to windows or state. With several stages, another GPU may set them.
        let mixed =
            ["gemma", "gpt-oss", "llama-4", "qwen3.5", "qwen3.6"].iter().any(|name| launch.shape.starts_with(name));
        let comparable = !mixed || launch.release.as_str() > "0.2";
        if let Some(tokens) = launch.tokens.filter(|_| comparable && !launch.flags.contains("-pp")) {
            let per_gib = asked["cache_tokens"].as_f64().unwrap() / (logged + error);
            assert!((per_gib / (tokens / logged) - 1.0).abs() < 0.01, "{per_gib} tokens in a GiB: {row}");
        }
    }
    errors.sort_by(f64::total_cmp);
    let (lowest, median, highest) = (errors[0], errors[errors.len() / 2], errors[errors.len() - 1]);
    println!("{} pools, off by {lowest:+.2} to {highest:+.2} GiB, median {median:+.2}", errors.len());
    println!("{passed} of {started} that started pass as typed; {} of {failed} that ran out are missed", missed.len());
    assert!(highest <= 0.5 && median >= -1.0);
    assert!(100 * passed >= 95 * started);
    missed
}

#[test]
fn the_fitted_launches_are_predicted() {
    assert_eq!(compare(false), [""; 0]);
}

#[test]
fn the_held_out_launches_are_predicted() {
    // A known miss, which `docs/vllm.md` states: its graphs took several times what any fitted launch of its size did.
    assert_eq!(compare(true), ["0.19.0 24g qwen3.5-9b -tp 4 --max-model-len 32768: out of memory, fits"]);
}
