//! One reading of the machine, made while the caller does something else.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};

use super::{Machine, nvidia, sensor, with_remedy};

pub struct Reading {
    read: Arc<dyn Fn() -> Result<Machine> + Send + Sync>,
    thread: Cell<Option<JoinHandle<Result<Machine>>>>,
    result: OnceCell<Result<Machine>>,
}

impl Reading {
    /// `read` asks the drivers. It is called at most once, and must end of its own accord.
    pub fn new(read: impl Fn() -> Result<Machine> + Send + Sync + 'static) -> Self {
        Self { read: Arc::new(read), thread: Cell::new(None), result: OnceCell::new() }
    }

    /// One that has been made already.
    pub fn of(machine: Machine) -> Self {
        let reading = Self::new(|| unreachable!("it has its result"));
        reading.result.get_or_init(|| Ok(machine));
        reading
    }

    /// Waits for the driver's library to load, but not for the driver to start. One that hangs while it loads holds
    /// the loader's lock, without which no thread can start: after an error here, the caller must start none.
    pub fn start(&self) -> Result<()> {
        let running = self.thread.take();
        if running.is_some() || self.result.get().is_some() {
            self.thread.set(running);
            return Ok(());
        }
        let (library, read) =
            (sensor::within_deadline(|| Ok(nvidia::load_library())).map_err(with_remedy)?, Arc::clone(&self.read));
        let read_and_unload = move || {
            let _loaded = library;
            read()
        };
        self.thread.set(thread::Builder::new().name("machine".into()).spawn(read_and_unload).ok());
        Ok(())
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
