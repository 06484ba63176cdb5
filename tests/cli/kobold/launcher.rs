//! Our reading of a command is the real launcher's.

use std::collections::BTreeMap;
use std::ffi::OsString;

use vramguard::internals::{
    Circumstances, CommandLine, Env, Flash, Guard, Judged, Judgement, KoboldRelease, Settings, Sources, kobold_grammar,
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

fn read(command: CommandLine) -> String {
    let env = Env::from_iter([("VRAMGUARD_VRAM", "24G,24G")]);
    match Guard::new(command, &Sources::read(Vec::new(), None, &env), &env).judge(&Circumstances::default()) {
        Judgement::Judged(judged) => describe(&judged),
        Judgement::Unknown(cause) => format!("{cause:#}"),
        _ => "no model".into(),
    }
}

/// In the words of `launcher.tsv`.
fn describe(Judged { request, job, .. }: &Judged) -> String {
    let asked = &request.asked;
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
        let ours = read(command(&sandbox, version, args));
        (ours != answer).then(|| format!("{version} {args}\n  real: {answer}\n  ours: {ours}\n"))
    };
    assert!(answers.lines().count() > 100);
    let mismatches: String = answers.lines().filter_map(mismatch).collect();
    assert!(mismatches.is_empty(), "{mismatches}");
}
