//! One reading of the machine, made while the caller does something else.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};

use super::Machine;

pub struct Reading {
    read: Arc<dyn Fn() -> Result<Machine> + Send + Sync>,
    thread: Cell<Option<JoinHandle<Result<Machine>>>>,
    result: OnceCell<Result<Machine>>,
}

impl Reading {
    /// `read` is called at most once, and must return without being cancelled.
    pub fn new(read: impl Fn() -> Result<Machine> + Send + Sync + 'static) -> Self {
        Self { read: Arc::new(read), thread: Cell::new(None), result: OnceCell::new() }
    }

    /// One that has been made already.
    pub fn of(machine: Machine) -> Self {
        let reading = Self::new(|| unreachable!("it has its result"));
        reading.result.get_or_init(|| Ok(machine));
        reading
    }

    pub fn start(&self) {
        let read = Arc::clone(&self.read);
        let spawn = || thread::Builder::new().name("machine".into()).spawn(move || read()).ok();
        if self.result.get().is_none() {
            self.thread.set(self.thread.take().or_else(spawn));
        }
    }

    pub fn get(&self) -> Result<&Machine> {
        let finish = || match self.thread.take() {
            Some(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            None => (self.read)(),
        };
        self.result.get_or_init(finish).as_ref().map_err(|error| anyhow!("{error:#}"))
    }
}

/// The drivers must be shut down again before an `exec`.
impl Drop for Reading {
    fn drop(&mut self) {
        drop(self.thread.take().map(JoinHandle::join));
    }
}
