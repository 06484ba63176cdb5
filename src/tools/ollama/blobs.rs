//! The headers of GGUF files, each read once however many names share it.

use std::collections::{BTreeSet, HashMap};
use std::num::NonZero;
use std::path::PathBuf;
use std::rc::Rc;
use std::thread;

use anyhow::{Context, Result, anyhow};

use crate::model::source::Source;
use crate::model::{Model, gguf};

/// Reading a header is mostly skipping its tokenizer, which keeps a core busy.
const MOST_READERS: usize = 4;

/// The files of one GGUF, of which most have only one.
pub type Shards = Vec<PathBuf>;

pub struct Blobs(HashMap<Shards, Result<Rc<Model>>>);

impl Blobs {
    pub fn read<'a>(paths: impl Iterator<Item = &'a Shards>) -> Self {
        let paths = Vec::from_iter(paths.cloned().collect::<BTreeSet<_>>());
        let readers = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_READERS);
        let read = |share: &[Shards]| -> Vec<_> { share.iter().map(read_one).collect() };
        let models: Vec<_> = thread::scope(|scope| {
            let mut shares = paths.chunks(paths.len().div_ceil(readers).max(1));
            let own = shares.next().unwrap_or_default();
            let start = |share| (share, thread::Builder::new().spawn_scoped(scope, move || read(share)));
            let started: Vec<_> = shares.map(start).collect();
            // Where no thread can be had, this one does the work.
            let finished = started.into_iter().map(|(share, thread)| (share, thread.ok().and_then(|t| t.join().ok())));
            let others = finished.flat_map(|(share, results)| results.unwrap_or_else(|| read(share)));
            read(own).into_iter().chain(others).collect()
        });
        Self(paths.into_iter().zip(models.into_iter().map(|model| model.map(Rc::new))).collect())
    }

    pub fn get(&self, shards: &Shards) -> Result<Rc<Model>> {
        let model = self.0.get(shards).context("its file was not read")?;
        model.as_ref().cloned().map_err(|error| anyhow!("{error:#}"))
    }
}

fn read_one(shards: &Shards) -> Result<Model> {
    let sources: Vec<_> = shards.iter().cloned().map(Source::File).collect();
    match &sources[..] {
        [] => Err(anyhow!("it has no file")),
        [only] => gguf::read(only, &[]),
        [first, others @ ..] => gguf::read_with_shards(first, others, &[]),
    }
}
