//! Readings as CSV, a row for each GPU.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::fcntl::OFlag;

use super::view;
use crate::machine::Gpu;
use crate::terminal::plain;

const HEADER: [&str; 9] =
    ["time", "id", "name", "total_bytes", "used_bytes", "free_bytes", "used_percent", "top_holder", "top_holder_bytes"];

pub struct Record {
    writer: csv::Writer<Box<dyn Write>>,
    /// For messages.
    name: String,
}

impl Record {
    pub fn stdout() -> Result<Self> {
        Self::new(Box::new(io::stdout()), "stdout".into(), true)
    }

    /// Continues the file, so that a restart loses nothing.
    pub fn append(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        // A FIFO that nobody reads must not hold up the alarm.
        let opened = File::options().append(true).create(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path);
        let file = opened.with_context(|| name.clone())?;
        let is_new = file.metadata()?.len() == 0;
        Self::new(Box::new(file), name, is_new)
    }

    fn new(to: Box<dyn Write>, name: String, is_new: bool) -> Result<Self> {
        let mut writer = csv::Writer::from_writer(to);
        if is_new {
            writer.write_record(HEADER)?;
        }
        Ok(Self { writer, name })
    }

    pub fn write(&mut self, gpus: &[Gpu]) -> Result<()> {
        let time = format!("{:.3}", Timestamp::now());
        let mut write = || {
            for gpu in gpus {
                let top = gpu.holders.first();
                let (holder, held) = (top.map(|holder| cell(&holder.name)), top.and_then(|holder| holder.bytes));
                let (id, name, percent) = (cell(&gpu.id), cell(&gpu.name), view::percent(gpu));
                self.writer.serialize((&time, id, name, gpu.total, gpu.used(), gpu.free, percent, holder, held))?;
            }
            self.writer.flush()
        };
        write().with_context(|| self.name.clone())
    }
}

/// Any process can name itself, and a spreadsheet would run a name that looks like a formula.
fn cell(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{guard}{}", plain(text))
}
