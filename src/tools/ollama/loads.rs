//! A server and its models, in the terms that every tool shares.

use std::rc::Rc;

use super::runner::Runner;
use super::server::Server;
use crate::request::{AllowedChanges, CacheType, ContextLimits, Flash, Loads, Origin, SharedLoads, StoredModel};
use crate::tools::ggml::CONTEXT_STEP;

pub fn shared(server: &Server, runners: &[Rc<Runner>], is_running: bool) -> Loads {
    let tolerated = |kind: &CacheType| runners.iter().all(|runner| runner.tolerates(*kind));
    let allowed = AllowedChanges {
        split: server.settings.split.is_none(),
        flash: server.settings.flash == Flash::Auto,
        context: Some(ContextLimits { origin: server.context_origin, divided: false, step: CONTEXT_STEP }),
        slots: Some(Origin::Typed),
        caches: [CacheType::Q8_0, CacheType::Q4_0].into_iter().filter(tolerated).collect(),
        caches_need_flash: true,
        prompt_cache: !is_running && server.ram_limits_are_open[0],
        checkpoints: !is_running && server.ram_limits_are_open[1],
        ..AllowedChanges::default()
    };
    Loads::Shared(Box::new(SharedLoads {
        models: runners.iter().map(stored).map(Rc::new).collect(),
        asked: server.settings.clone(),
        allowed,
        gpus: server.gpus.clone(),
        ram: server.ram,
        loaded_models: server.loaded_models_origin,
        is_running,
    }))
}

fn stored(runner: &Rc<Runner>) -> StoredModel {
    StoredModel {
        names: runner.names().map(ToString::to_string).collect(),
        file: runner.blob.clone(),
        layers: runner.layers,
        all_layers: runner.shape.layers() as u32,
        forced: runner.forced,
        own_context: runner.context,
        supports_flash: runner.supports_flash(),
        headroom: runner.headroom(),
        least_headroom: runner.least_headroom(),
        rough: runner.rough(),
        loader: runner.clone(),
    }
}
