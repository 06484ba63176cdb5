//! Our reading of a command is the real launcher's, and a rewritten command reads as its plan.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use fastrand::Rng;
use vramguard::internals::{
    CommandLine, Env, Flash, GIB, Host, Job, Knob, KoboldRelease, MIB, Options, Policy, Settings, Tool, kobold_grammar,
    plan,
};

use super::{FIXTURES, machine, release};
use crate::support::Sandbox;

/// The tests share a working directory, so every path, in the config files too, is made absolute.
fn anchored() -> Sandbox {
    let sandbox = machine(&[]);
    for name in ["new.kcpps", "old.kcpps", "autofit.kcpps", "template.kcppt"] {
        let text = std::fs::read_to_string(sandbox.path(name)).unwrap();
        sandbox.write(name, text.replace("moe.gguf", sandbox.path("moe.gguf").to_str().unwrap()));
    }
    sandbox
}

fn command(sandbox: &Sandbox, version: &str, args: &str) -> CommandLine {
    let anchor = |word: &str| {
        let (flag, name) = word.split_at(word.find('=').map_or(0, |at| at + 1));
        let path = sandbox.path(name);
        if path.exists() { format!("{flag}{}", path.display()).into() } else { OsString::from(word) }
    };
    CommandLine::new(format!("{} {args}", release(sandbox, version)).split_whitespace().map(anchor))
}

fn read(command: &CommandLine, vram: &[u64]) -> anyhow::Result<Option<Job>> {
    let options = Options { vram: Some(vram.into()), ..Options::default() };
    (Tool::named("koboldcpp").unwrap().read)(command, &Host::new(&Env::default(), &options, None, Duration::ZERO))
}

/// In the words of `launcher.tsv`.
fn describe(job: &Job) -> String {
    let (request, asked) = (&job.request, &job.request.asked);
    let gpus: Vec<_> = request.gpus.iter().map(|gpu| gpu.id.trim_start_matches("assumed-")).collect();
    let gpus = if gpus.is_empty() { "none".into() } else { gpus.join(",") };
    let layers = request.allowed.fitter.as_ref().map_or(asked.gpu_layers.to_string(), |_| "autofit".into());
    let (model, Settings { context, batch, .. }) = (job.model.rsplit('/').next().unwrap(), asked);
    let words = [
        Some(format!(
            "{model} context={context} layers={layers} gpus={gpus} cache={} batch={batch}",
            asked.cache.key.name
        )),
        (asked.cpu_experts > 0).then(|| format!("experts={}", asked.cpu_experts)),
        asked.split.as_ref().map(|shares| format!("split={}:{}", shares[0], shares[1])),
        (asked.flash == Flash::On).then(|| "flash".into()),
        (!asked.cache_on_gpu).then(|| "lowvram".into()),
        (!asked.projector_on_gpu).then(|| "mmprojcpu".into()),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[test]
fn each_release_has_the_flags_of_its_real_parser_and_no_others() {
    let table = std::fs::read_to_string(format!("{FIXTURES}/flags.tsv")).unwrap();
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split('\t').collect()).collect();
    for minor in 76..=115 {
        let grammar = kobold_grammar(KoboldRelease(minor));
        let applies = |row: &&Vec<&str>| (row[2].parse().unwrap()..=row[3].parse().unwrap()).contains(&minor);
        let mut real = BTreeMap::new();
        for row in rows.iter().filter(applies) {
            real.extend(row[0].split('|').map(|name| (name, (row[0].split('|').next().unwrap(), row[1].to_owned()))));
        }
        for name in rows.iter().flat_map(|row| row[0].split('|')) {
            let ours = grammar.flag(name).map(|flag| (flag.name(), format!("{:?}", flag.arity)));
            assert_eq!(ours.as_ref(), real.get(name), "{name} in 1.{minor}");
        }
    }
}

#[test]
fn commands_mean_what_they_meant_to_the_real_launcher() {
    let sandbox = anchored();
    let answers = std::fs::read_to_string(format!("{FIXTURES}/launcher.tsv")).unwrap();
    let mismatch = |line: &str| {
        let [version, args, answer] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let ours = match read(&command(&sandbox, version, args), &[24 * GIB; 2]) {
            Ok(job) => job.as_ref().map_or("no model".into(), describe),
            Err(error) => format!("{error:#}"),
        };
        (ours != answer).then(|| format!("{version} {args}\n  real: {answer}\n  ours: {ours}\n"))
    };
    assert!(answers.lines().count() > 100);
    let mismatches: String = answers.lines().filter_map(mismatch).collect();
    assert!(mismatches.is_empty(), "{mismatches}");
}

#[test]
fn a_rewritten_command_asks_for_its_plan_and_is_not_rewritten_again() {
    let sandbox = anchored();
    let starts =
        ["m.gguf", "--model moe.gguf", "new.kcpps", "--config old.kcpps", "template.kcppt", "--config autofit.kcpps"];
    let extras = [
        "--contextsize 65536",
        "--context=40000",
        "--gpulayers 99",
        "--blasbatchsize 2048",
        "--tensor_split 1 1",
        "--mmproj mmproj.gguf",
        "--enableguidance",
        "--draftmodel small.gguf",
    ];
    let mut changed = Vec::new();
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let version = rng.choice(["1.90", "1.98", "1.100", "1.105", "1.108", "1.112", "1.115", "1.124"]).unwrap();
        let start = rng.choice(starts).unwrap();
        let args: Vec<_> = [start].into_iter().chain(extras.into_iter().filter(|_| rng.u8(..3) == 0)).collect();
        let vram: Vec<_> = (0..rng.usize(1..=2)).map(|_| rng.u64(4000..24000) * MIB).collect();
        let rewrite = |command: &CommandLine| {
            let job = read(command, &vram).unwrap().unwrap();
            let mut plan = plan(&job.request, &Policy::default()).ok()?;
            job.writer.amend(&mut plan);
            Some((job.writer.write(&plan).command, plan, job))
        };
        let Some((once, plan, _)) = rewrite(&command(&sandbox, version, &args.join(" "))) else { continue };
        let (twice, _, job) = rewrite(&once).unwrap();
        let case = format!("seed {seed}: {version} {args:?} became {:?}", &once.args[1..]);
        assert_eq!(job.request.asked, plan.settings, "{case}");
        assert_eq!(twice, once, "{case}");
        changed.extend(plan.changes);
    }
    use Knob::*;
    for knob in [Split, Flash, Cache, Experts, Batch, Context, Projector, Layers, Pin, Fitter] {
        assert!(changed.contains(&knob), "no case changed {knob:?}");
    }
}
