//! What must hold for every plan, over seeded random commands, cards and policies.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use fastrand::Rng;
use vramguard::internals::{
    Budget, CacheType, CommandLine, Env, GIB, Host, Job, Keep, Knob, MIB, Margin, Options, Plan, Policy, Settings, Tool,
};

use crate::support::Sandbox;
use crate::support::gguf::Gguf;

const CASES: u64 = 250;
const BUILDS: [u32; 5] = [5649, 6800, 7423, 7880, 9222];
const KEEPS: [(Keep, &[Knob]); 9] = [
    (Keep::Split, &[Knob::Split]),
    (Keep::Flash, &[Knob::Flash]),
    (Keep::Ctx, &[Knob::Context]),
    (Keep::Slots, &[Knob::Slots]),
    (Keep::Kv, &[Knob::Cache, Knob::CacheToRam]),
    (Keep::Experts, &[Knob::Experts]),
    (Keep::Batch, &[Knob::Batch]),
    (Keep::Projector, &[Knob::Projector]),
    (Keep::Layers, &[Knob::Layers]),
];
/// Marks the words that no build knows.
const FOREIGN: &[u8] = b"--\xffodd";

struct Case<'a> {
    seed: u64,
    sandbox: &'a Sandbox,
    command: CommandLine,
    options: Options,
}

impl<'a> Case<'a> {
    fn random(seed: u64, sandbox: &'a Sandbox) -> Self {
        let mut rng = Rng::with_seed(seed);
        let vram: Vec<u64> = (0..rng.choice([1, 1, 1, 2, 2, 4]).unwrap()).map(|_| rng.u64(1200..26000) * MIB).collect();
        let policy = Policy {
            margin: rng.choice([Margin::Exact, Margin::Factor(1.15)]).unwrap(),
            reserve: rng.choice([0, 0, GIB]).unwrap(),
            keep: KEEPS.iter().map(|(keep, _)| *keep).filter(|_| rng.u8(..10) == 0).collect(),
            min_context: rng.choice([8192, 8192, 3000, 32768]).unwrap(),
            min_cache: rng.choice([CacheType::Q8_0, CacheType::Q8_0, CacheType::Q4_0]).unwrap(),
            ..Policy::default()
        };
        let command = random_command(&mut rng, sandbox, vram.len());
        let ram = rng.choice([None, None, Some(6 * GIB), Some(32 * GIB)]).unwrap();
        Self { seed, sandbox, command, options: Options { policy, vram: Some(vram), ram, ..Options::default() } }
    }

    fn read(&self, command: &CommandLine) -> Job {
        let env: Env = [("HOME", self.sandbox.path(""))].into_iter().collect();
        let host = Host::new(&env, &self.options, Some(command.program.as_ref()), Duration::ZERO);
        (Tool::named("llama-server").unwrap().read)(command, &host).unwrap().unwrap()
    }

    fn rewrite(&self, job: &Job, plan: &Plan, typed: &CommandLine) -> CommandLine {
        if plan.changes.is_empty() { typed.clone() } else { job.writer.write(plan).command }
    }

    fn fits(&self, job: &Job, settings: &Settings) -> bool {
        Budget::new(&job.request, &self.options.policy).misses(&job.request.workload.usage(settings)).count() == 0
    }
}

fn random_command(rng: &mut Rng, sandbox: &Sandbox, gpus: usize) -> CommandLine {
    let path = |name: String| sandbox.path(name).to_str().unwrap().to_owned();
    let build = rng.choice(BUILDS).unwrap();
    let split = (0..gpus).map(|_| rng.u8(..4).to_string()).collect::<Vec<_>>().join(",");
    let choices: [(u8, String); 10] = [
        (100, format!("-m {}", path(format!("{}.gguf", rng.usize(..7))))),
        (75, format!("-c {}", rng.choice([0, 2048, 8192, 20000, 32768, 131_072]).unwrap())),
        (60, format!("-ngl {}", rng.choice([99, 99, 99, 20, 0]).unwrap())),
        (25, format!("-np {}", rng.u8(1..9))),
        (25, format!("-ub {}", rng.choice([64, 300, 1000, 2048]).unwrap())),
        (30, format!("-ts {split}")),
        (10, format!("--mmproj {}", path("projector.gguf".into()))),
        (10, "-ctk q8_0".into()),
        (15, "--no-mmap".into()),
        (if build > 5649 { 25 } else { 0 }, rng.choice(["-fa off", "-fa on", "-kvu", "-ncmoe 5"]).unwrap().into()),
    ];
    let chosen = choices.iter().filter(|(percent, _)| rng.u8(..100) < *percent);
    let mut flags: Vec<Vec<OsString>> = chosen.map(|(_, words)| words.split(' ').map(Into::into).collect()).collect();
    flags.extend((0..3).map(|index| vec![OsString::from_vec([FOREIGN, &[b'0' + index]].concat())]));
    rng.shuffle(&mut flags);
    CommandLine {
        program: path(format!("{build}/llama-server")).into(),
        args: flags.concat(),
        ..CommandLine::default()
    }
}

fn check(case: &Case, job: &Job, plan: &Plan) -> Result<(), String> {
    let require = |holds: bool, property: &str| if holds { Ok(()) } else { Err(property.to_owned()) };
    let (request, policy) = (&job.request, &case.options.policy);
    let delegated = plan.changes.contains(&Knob::Fitter);
    require(delegated || case.fits(job, &plan.settings), "a plan fits its budget")?;
    let only_fitter = plan.changes.iter().all(|knob| matches!(knob, Knob::Pin | Knob::Fitter));
    require(!case.fits(job, &request.asked) || only_fitter, "a command that fits is unchanged")?;
    for (keep, knobs) in KEEPS {
        let stays = |knob: &Knob| knob.taken_from(&request.asked, &plan.settings) == plan.settings;
        require(!policy.keeps(keep) || knobs.iter().all(stays), "kept settings stay")?;
    }
    for knob in plan.changes.iter().filter(|knob| !delegated && **knob != Knob::Pin) {
        let undone = knob.taken_from(&request.asked, &plan.settings);
        // More slots in the same memory would leave each less than the least context.
        let starves_slots = *knob == Knob::Slots && plan.changes.contains(&Knob::Context);
        require(starves_slots || !case.fits(job, &undone), &format!("no change is needless: {knob:?}"))?;
    }

    let rewritten = case.rewrite(job, plan, &case.command);
    let foreign = |command: &CommandLine| {
        command.args.iter().filter(|word| word.as_encoded_bytes().starts_with(FOREIGN)).cloned().collect::<Vec<_>>()
    };
    require(foreign(&rewritten) == foreign(&case.command), "unknown words keep their bytes and order")?;
    let again = case.read(&rewritten);
    let says =
        |settings: &Settings, job: &Job| (settings.context, settings.gpu_layers, job.request.workload.usage(settings));
    require(says(&again.request.asked, &again) == says(&plan.settings, job), "the command says what the plan says")?;
    let second =
        vramguard::internals::plan(&again.request, policy).map_err(|_| "a rewritten command is not refused")?;
    require(case.rewrite(&again, &second, &rewritten) == rewritten, "guarding a rewritten command changes nothing")
}

#[test]
fn every_plan_keeps_the_promises() {
    let sandbox = Sandbox::new();
    let models = [
        Gguf::llama_8b,
        Gguf::llama_70b,
        Gguf::qwen_half_b,
        Gguf::qwen_14b,
        Gguf::moe,
        Gguf::sliding_window,
        Gguf::hybrid,
    ];
    for (index, model) in models.iter().enumerate() {
        model().write(sandbox.path(format!("{index}.gguf")));
    }
    Gguf::projector().write(sandbox.path("projector.gguf"));
    for build in BUILDS {
        let help = format!("{}/tests/fixtures/llama-server/help-{build}.txt", env!("CARGO_MANIFEST_DIR"));
        sandbox.script(&format!("{build}/llama-server"), &format!("cat '{help}'"));
    }

    let cases = std::env::var("PROPERTY_CASES").map_or(CASES, |count| count.parse().unwrap());
    let (mut failures, mut changed) = (Vec::new(), 0);
    for case in (0..cases).map(|seed| Case::random(seed, &sandbox)) {
        let job = case.read(&case.command);
        let Ok(plan) = vramguard::internals::plan(&job.request, &case.options.policy) else { continue };
        changed += u64::from(!plan.changes.is_empty());
        if let Err(property) = check(&case, &job, &plan) {
            let Case { seed, command, options: Options { policy, vram, ram, .. }, .. } = &case;
            failures.push(format!(
                "seed {seed}: {property}\n  {command:?}\n  {policy:?} {vram:?} {ram:?}\n  {:?} {:?}",
                plan.changes, plan.settings
            ));
        }
    }
    assert!(
        failures.is_empty(),
        "{} failures, the first:\n{}",
        failures.len(),
        failures[..failures.len().min(8)].join("\n")
    );
    assert!(changed > cases / 3, "only {changed} of {cases} commands needed a change");
}
