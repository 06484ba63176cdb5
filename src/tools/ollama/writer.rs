//! A plan in, the server's environment out.

use super::selection::Selection;
use super::variables::{self, Assignment, CONTEXT, FIT_TARGET, OVERHEAD};
use super::{headroom, remarks};
use crate::command::CommandLine;
use crate::note::Note;
use crate::plan::{self, Keep, Knob, Plan};
use crate::request::Origin;
use crate::size::MIB;
use crate::tools::{Job, Rewrite, Writer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// The command starts the server, so the changes are made.
    Server,
    /// The command is a client, so they are only named.
    Client {
        /// The context comes from the Modelfile, which no variable overrides.
        modelfile_context: bool,
    },
}

struct Environment {
    typed: CommandLine,
    selection: Selection,
    audience: Audience,
}

pub fn job(typed: &CommandLine, selection: Selection, audience: Audience, model: String, mut notes: Vec<Note>) -> Job {
    let mut request = selection.request();
    // Where every model spills, the closest is made to spill as little as it can.
    let spills = selection.staying.is_empty() && selection.left_out.first().is_some_and(|closest| !closest.forced);
    request.allowed.layers = spills && audience == Audience::Server;
    let writer = Environment { typed: typed.clone(), selection, audience };
    let outcome = plan::plan(&request, &writer.selection.policy);
    // The server is of use even if none of its models is, so a refusal is only advice.
    let advisory = audience != Audience::Server || outcome.is_err();
    let applied = outcome.ok().filter(|_| !advisory).map(|mut plan| {
        writer.amend(&mut plan);
        plan
    });
    notes.extend(remarks::outlook(&writer.selection, applied.as_ref()));
    Job { request, writer: Box::new(writer), model, file: None, notes, ready_url: None, advisory }
}

impl Writer for Environment {
    fn amend(&self, plan: &mut Plan) {
        let Selection { server, policy, staying, left_out, .. } = &self.selection;
        let headroom = headroom::needed(&self.selection, &plan.settings);
        // No variable sets the layers: Ollama places as many as it believes to fit.
        if let (Some(at), Some(spilling)) =
            (plan.changes.iter().position(|knob| *knob == Knob::Layers), left_out.first())
        {
            plan.changes[at] = Knob::Fitter;
            plan.settings.gpu_layers = spilling.layers;
            plan.fitter_margins = Some(vec![headroom.unwrap_or(spilling.headroom()); server.gpus.len()]);
        }
        if let Some(limit) = staying.first().or(left_out.first()).filter(|_| plan.changes.contains(&Knob::Split)) {
            let layers = limit.place(&plan.settings, limit.layers).layers;
            plan.settings.split = Some(layers.into_iter().map(|count| count as f32).collect());
        }
        let is_narrower = |bytes| staying.iter().chain(left_out).all(|runner| bytes <= runner.headroom());
        plan.changes.extend(headroom.map(|bytes| if is_narrower(bytes) { Knob::Pin } else { Knob::Headroom }));
        let may_unload = server.loaded_models_origin == Origin::Default && !policy.keeps(Keep::Models);
        if may_unload && headroom::is_crowded(&self.selection, &plan.settings, headroom) {
            plan.settings.loaded_models = 1;
            plan.changes.push(Knob::LoadedModels);
        }
    }

    fn write(&self, plan: &Plan) -> Rewrite {
        let mut rewrite = Rewrite { command: self.typed.clone(), ..Rewrite::default() };
        for &knob in &plan.changes {
            let assignments = match knob {
                Knob::Headroom | Knob::Pin => self.headroom(plan),
                _ => variables::assignments(knob, &self.selection.server.settings, &plan.settings),
            };
            let spelling = match (knob, self.audience) {
                (Knob::Context, Audience::Client { modelfile_context: true }) => {
                    format!("PARAMETER num_ctx {}", plan.settings.context)
                }
                _ => variables::spell(&assignments),
            };
            rewrite.spellings.push((knob, spelling));
            if self.audience == Audience::Server {
                rewrite.command.env.extend(variables::as_changes(assignments));
            }
        }
        if self.audience != Audience::Server {
            rewrite.notes = remarks::remedies(&self.selection, &rewrite.spellings);
        }
        rewrite
    }
}

impl Environment {
    fn headroom(&self, plan: &Plan) -> Vec<Assignment> {
        let server = &self.selection.server;
        let Some(bytes) = headroom::needed(&self.selection, &plan.settings) else { return Vec::new() };
        if server.release.has_llama_server() {
            return vec![(FIT_TARGET, (bytes / MIB).to_string())];
        }
        let mut assignments = vec![(OVERHEAD, bytes.to_string())];
        if server.changes_tier(bytes) && !plan.changes.contains(&Knob::Context) {
            assignments.push((CONTEXT, plan.settings.context.to_string()));
        }
        assignments
    }
}
