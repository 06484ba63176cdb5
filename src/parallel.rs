//! Work on a few threads.

use crate::order::Order as _;
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{iter, panic, thread};

/// Reading a header is mostly skipping its tokenizer, which keeps a core busy. More threads than this gain little.
const MOST_CORES: usize = 4;

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get).min(MOST_CORES)
}

/// The results come in the order of the items. Where no thread can be had, this one does the work.
pub fn map<T: Sync, R: Send>(items: &[T], threads: usize, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < items.len());
    let drain = || iter::from_fn(take).map(|index| (index, work(&items[index]))).collect::<Vec<_>>();
    let mut results = thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, drain).ok();
        let others: Vec<_> = (1..threads.min(items.len())).filter_map(spawn).collect();
        let mut results = drain();
        results
            .extend(others.into_iter().flat_map(|other| other.join().unwrap_or_else(|why| panic::resume_unwind(why))));
        results
    });
    results.order_by(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Does `work` while another thread, if one can be had, does something that only saves time later.
pub fn beside<R>(optional: impl FnOnce() + Send, work: impl FnOnce() -> R) -> R {
    thread::scope(|scope| {
        let _ = thread::Builder::new().spawn_scoped(scope, optional);
        work()
    })
}
