//! What must hold for every plan, from a command line to a command line, over seeded random commands and cards.

mod commands;
mod speed;

use std::ffi::OsString;

use fastrand::Rng;
use vramguard::internals::{
    Change, Circumstances, CommandLine, Env, Guard, Judged, Judgement, Keep, Knob, Plan, Settings, Sources,
};

use self::commands::{FOREIGN, Generator};
use crate::support::Sandbox;

const CASES: u64 = 200;
const KEEPS: [(&str, Keep, &[Knob]); 12] = [
    ("split", Keep::Split, &[Knob::Split]),
    ("flash", Keep::Flash, &[Knob::Flash]),
    ("ctx", Keep::Ctx, &[Knob::Context]),
    ("slots", Keep::Slots, &[Knob::Slots]),
    ("kv", Keep::Kv, &[Knob::Cache, Knob::DraftCache, Knob::CacheToRam]),
    ("experts", Keep::Experts, &[Knob::Experts, Knob::ExpertCache]),
    ("batch", Keep::Batch, &[Knob::Batch]),
    ("projector", Keep::Projector, &[Knob::Projector]),
    ("layers", Keep::Layers, &[Knob::Layers, Knob::FeedForward, Knob::Offload]),
    ("draft", Keep::Draft, &[Knob::Draft]),
    ("gpus", Keep::Gpus, &[Knob::Gpus]),
    ("prompt-cache", Keep::PromptCache, &Knob::PROMPT_CACHES),
];

struct Case<'a> {
    sandbox: &'a Sandbox,
    command: CommandLine,
    /// The text of vramguard's config.
    config: String,
    keep: Vec<Keep>,
    min_context: u64,
}

impl<'a> Case<'a> {
    fn random(seed: u64, sandbox: &'a Sandbox, generator: &Generator) -> Self {
        let mut rng = Rng::with_seed(seed);
        let gpus = rng.choice([1, 1, 1, 2, 2, 4]).unwrap();
        let mut free = || if rng.u8(..20) == 0 { rng.u64(50..1200) } else { rng.u64(1200..26000) };
        let vram: Vec<_> = (0..gpus).map(|_| format!("{}M", free())).collect();
        let cards: Vec<_> = (0..gpus).map(|_| rng.choice(["a6000", "a6000", "a40", "pro6000"]).unwrap()).collect();
        let kept: Vec<_> = KEEPS.iter().filter(|_| rng.u8(..10) == 0).collect();
        let min_context = rng.choice([8192, 8192, 3000, 32768]).unwrap();
        let config = [
            if rng.bool() { format!("gpu = {cards:?}") } else { String::new() },
            format!("vram = {vram:?}"),
            rng.choice(["", "", "ram = '6G'", "ram = '32G'"]).unwrap().into(),
            // A policy means the same for one model as for all.
            rng.choice(["", "[models.'*']"]).unwrap().into(),
            format!("margin = '{}'", rng.choice(["exact", "1.15"]).unwrap()),
            format!("reserve = '{}'", rng.choice(["0", "0", "1G"]).unwrap()),
            format!("keep = {:?}", Vec::from_iter(kept.iter().map(|(name, ..)| name))),
            format!("min-ctx = {min_context}"),
            format!("min-kv = '{}'", rng.choice(["q8_0", "q8_0", "q4_0"]).unwrap()),
        ];
        let (command, keep) = ((generator.draw)(&mut rng, sandbox, gpus), kept.iter().map(|kept| kept.1).collect());
        Self { sandbox, command, config: config.join("\n"), keep, min_context }
    }

    /// The command's own variables are set, as a shell would set them.
    fn judge(&self, command: &CommandLine) -> Result<Box<Judged>, String> {
        let bare = self.sandbox.command("");
        let inherited = bare.get_envs().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
        let own = command.env.iter().filter_map(|(name, value)| Some((OsString::from(name), value.clone()?)));
        let env: Env = inherited.chain(own).collect();
        let sources = Sources::read(Vec::new(), Some(&self.sandbox.write("config.toml", &self.config)), &env);
        assert!(sources.problems.is_empty(), "{:?}", sources.problems);
        match Guard::new(command.clone(), &sources, &env).judge(&Circumstances::default()) {
            Judgement::Judged(judged) => Ok(judged),
            Judgement::Unknown(cause) => Err(format!("a command is judged: {cause:#}")),
            _ => Err("a command loads a model".into()),
        }
    }
}

fn fits(Judged { request, budget, .. }: &Judged, settings: &Settings) -> bool {
    let usage = request.workload.usage(settings);
    let (least, most) = budget.share_bounds(request, &usage);
    budget.misses(&usage).count() == 0
        && request.workload.objection(settings).is_none()
        && settings.share.is_none_or(|percent| (least..=most).contains(&percent))
}

fn require(holds: bool, property: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(property.to_owned()) }
}

fn check_plan(case: &Case, judged: &Judged, plan: &Plan) -> Result<(), String> {
    let request = &judged.request;
    let handed_over = plan.handover().is_some() || request.allowed.fitter.as_ref().is_some_and(|own| own.is_forced);
    require(handed_over || fits(judged, &plan.settings), "a plan fits its budget")?;
    for knob in plan.knobs().filter(|knob| Knob::PROMPT_CACHES.contains(knob)) {
        let undone = request.workload.usage(&knob.taken_from(&request.asked, &plan.settings)).ram.prompt_cache;
        require(Some(undone) > judged.budget.room_for_prompt_caches(&plan.usage), "no limit on RAM is needless")?;
    }
    // Neither those limits nor how many models stay loaded is part of one load's fit.
    let knobs = || plan.knobs().filter(|knob| *knob != Knob::LoadedModels && !Knob::PROMPT_CACHES.contains(knob));
    require(!fits(judged, &request.asked) || knobs().count() == 0, "a command that fits is unchanged")?;
    for (_, keep, knobs) in KEEPS {
        let stays = |knob: &Knob| knob.taken_from(&request.asked, &plan.settings) == plan.settings;
        require(!case.keep.contains(&keep) || knobs.iter().all(stays), "kept settings stay")?;
    }
    let each_slot = |settings: &Settings| settings.context / request.context_parts(settings);
    let floor = case.min_context.min(each_slot(&request.asked)).min(request.allowed.useful_context.unwrap_or(u64::MAX));
    require(each_slot(&plan.settings) >= floor, "the context stays above its floor")?;
    for knob in knobs().filter(|_| !handed_over) {
        let undone = knob.taken_from(&request.asked, &plan.settings);
        // More slots in the same memory would leave each less than the least context.
        let starves_slots = knob == Knob::Slots && plan.turns(Knob::Context);
        require(starves_slots || !fits(judged, &undone), &format!("no change is needless: {knob:?}"))?;
    }
    Ok(())
}

fn check_rewrite(case: &Case, judged: &Judged, plan: &Plan) -> Result<(), String> {
    let rewritten = &judged.rewrite.command;
    let foreign = |command: &CommandLine| {
        command.args.iter().filter(|word| word.as_encoded_bytes().starts_with(FOREIGN)).cloned().collect::<Vec<_>>()
    };
    require(foreign(rewritten) == foreign(&case.command), "unknown words keep their bytes and order")?;
    let again = case.judge(rewritten)?;
    let says = |judged: &Judged, settings: &Settings| {
        let usage = judged.request.workload.usage(settings);
        (settings.context, settings.unused_gpus.others(usage.gpus).collect::<Vec<_>>(), usage.ram)
    };
    let agrees =
        again.request.asked == plan.settings || says(&again, &again.request.asked) == says(judged, &plan.settings);
    // A server that is told other headroom demands other room.
    // Where every model spills, the plan stands for the nearest to fitting, which under new settings may be another.
    let is_another = again.request.layers != judged.request.layers && plan.handover().is_some();
    require(
        agrees || (judged.outlook.is_some() && (plan.headroom().is_some() || is_another)),
        "the command says what the plan says",
    )?;
    require(again.outcome.is_ok(), "a rewritten command is not refused")?;
    // Headroom shifts how Ollama divides a model that spills over several GPUs, and so what it overlooks on each.
    let may_shift = judged.outlook.is_some() && plan.handover().is_some() && judged.request.gpus.len() > 1;
    require(may_shift || again.rewrite.command == *rewritten, "guarding a rewritten command changes nothing")
}

/// `expected` are the changes that the commands must have drawn out between them, and with a fitter also a pin and a
/// handover. More are drawn until they have.
fn keeps_the_promises(generator: &Generator, expected: &[Knob], has_fitter: bool) {
    let sandbox = Sandbox::new();
    (generator.prepare)(&sandbox);
    let cases = std::env::var("PROPERTY_CASES").map_or(CASES, |count| count.parse().unwrap());
    let (mut failures, mut seen, mut hints) = (Vec::new(), Vec::new(), 0);
    let is_covered = |seen: &[Change]| {
        expected.iter().all(|knob| seen.contains(&Change::Setting(*knob))) && (!has_fitter || works_with_a_fitter(seen))
    };
    for seed in 0..5 * cases {
        if seed >= cases && is_covered(&seen) {
            break;
        }
        let case = Case::random(seed, &sandbox, generator);
        let checked = case.judge(&case.command).and_then(|judged| {
            hints += speed::check_hints(&case, &judged)?;
            let Ok(plan) = &judged.outcome else { return Ok(()) };
            seen.extend(plan.changes.clone());
            let checked = check_plan(&case, &judged, plan)
                .and_then(|()| check_rewrite(&case, &judged, plan))
                .and_then(|()| speed::check_no_way_is_faster(&case, &judged, plan))
                .and_then(|()| speed::check_margin_is_told(&case, &judged, plan));
            checked.map_err(|property| format!("{property}\n  {:?} {:?}", plan.changes, plan.settings))
        });
        let context = |property| format!("seed {seed}: {property}\n  {:?}\n  {:?}", case.command, case.config);
        failures.extend(checked.err().map(context));
    }
    assert!(
        failures.is_empty(),
        "{} failures, the first:\n{}",
        failures.len(),
        failures[..failures.len().min(4)].join("\n")
    );
    assert!(hints > 0, "no case drew a hint to follow");
    assert!(is_covered(&seen), "no case made one of the expected changes");
}

fn works_with_a_fitter(seen: &[Change]) -> bool {
    seen.contains(&Change::Pin) && seen.iter().any(|change| matches!(change, Change::Handover(_)))
}

#[test]
fn llama_server() {
    use Knob::*;
    keeps_the_promises(
        &commands::LLAMA,
        &[Split, Flash, Cache, Experts, Batch, Context, Slots, Layers, Projector, PromptCache, Gpus, FeedForward],
        true,
    );
}

#[test]
fn koboldcpp() {
    use Knob::*;
    keeps_the_promises(&commands::KOBOLD, &[Split, Flash, Cache, Experts, Batch, Context, Projector, Layers], true);
}

#[test]
fn vllm() {
    keeps_the_promises(&commands::VLLM, &[Knob::Share, Knob::Cache, Knob::Context, Knob::Slots, Knob::Offload], false);
}

#[test]
fn lm_studio() {
    keeps_the_promises(&commands::LM_STUDIO, &[Knob::Context, Knob::Layers], false);
}

#[test]
fn ollama() {
    keeps_the_promises(&commands::OLLAMA, &[Knob::Cache, Knob::Context, Knob::Slots], false);
}
