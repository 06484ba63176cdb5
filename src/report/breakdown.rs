//! A table of where the memory goes, with a bar for each GPU.

use std::fmt::Write;

use super::placement::device;
use super::subject;
use crate::guard::{Judged, changes};
use crate::plan::Margin;
use crate::request::{GpuUse, Usage};
use crate::size::Size;
use crate::terminal::{BOLD, bar, plain};

const LABEL_WIDTH: usize = 22;
const CELL_WIDTH: usize = 12;
const BAR_WIDTH: usize = 28;

struct Column {
    title: &'static str,
    usage: Usage,
    /// The model whose usage it is, where the command does not say.
    model: Option<String>,
}

pub fn tables(judged: &Judged) -> String {
    let request = &judged.request;
    let mut cases = vec![("as typed", &request.asked, &judged.as_typed)];
    match &judged.outcome {
        Ok(_) if judged.fits_as_typed() => {}
        Ok(plan) => cases.push(("planned", &plan.settings, &plan.usage)),
        Err(refusal) => cases.push(("at best", &refusal.settings, &refusal.usage)),
    }
    let mut text = String::new();
    for device in (0..request.gpus.len()).map(Some).chain([None]) {
        let column = |&(title, settings, usage)| {
            let model = subject::on_device(judged, settings, usage, device);
            Column { title, usage: model.usage, model: model.name }
        };
        let columns: Vec<_> = cases.iter().map(column).collect();
        let mut table = Table { text: &mut text, columns: &columns };
        match device {
            Some(gpu) => table.gpu(judged, gpu),
            None => table.ram(judged),
        }
    }
    // The summary gives the speed of a plan that leaves weights in RAM.
    if let Ok(plan) = &judged.outcome {
        let model = subject::overall(judged, &plan.settings, &plan.usage);
        if let Some(tokens) = judged.speed(&model.usage).filter(|_| model.usage.ram.per_token.weights == 0) {
            let whose = model.name.map(|name| format!(", for {}", plain(name))).unwrap_or_default();
            let _ = writeln!(text, "{BOLD}Speed: about {} tokens/s{BOLD:#}{whose}\n", changes::speed(tokens));
        }
    }
    text
}

struct Table<'a> {
    text: &'a mut String,
    columns: &'a [Column],
}

impl Table<'_> {
    fn gpu(&mut self, judged: &Judged, index: usize) {
        let (request, budget) = (&judged.request, &judged.budget);
        let (gpu, room) = (&request.gpus[index], budget.gpus[index]);
        self.heading(&format!(
            "{}: {} free of {}",
            plain(device(request, Some(index))),
            Size(gpu.free),
            Size(gpu.total)
        ));
        let mut row = |label: &str, bytes: &dyn Fn(&GpuUse) -> u64| self.row(label, |usage| bytes(&usage.gpus[index]));
        row("weights", &|used| used.weights);
        row("KV cache and state", &|used| used.cache);
        row("compute", &|used| used.compute);
        row("runtime", &|used| used.runtime);
        row("itemised", &GpuUse::itemised);
        for (label, bytes) in [("+ learned", room.learned), ("+ for this retry", room.for_retry)] {
            if bytes > 0 {
                row(label, &|_| bytes);
            }
        }
        if let Margin::Factor(factor) = budget.margin {
            row(&format!("file × {factor} + KV"), &|used| budget.rule(used));
        }
        row("need", &|used| budget.need(index, used));
        for Column { title, usage, .. } in self.columns {
            let need = budget.need(index, &usage.gpus[index]);
            let percent = (100.0 * need as f64 / room.limit.max(1) as f64).min(9999.0);
            self.line(format_args!(
                "  {title:9}{} {percent:3.0}% of {}",
                bar(need, room.limit, BAR_WIDTH),
                Size(room.limit)
            ));
        }
        self.text.push('\n');
    }

    fn ram(&mut self, judged: &Judged) {
        let available = judged.budget.ram.map_or("not checked".into(), |bytes| format!("{} available", Size(bytes)));
        self.heading(&format!("RAM: {available}"));
        self.row("must stay resident", |usage| judged.budget.ram_need(usage));
        self.row("mapped weights", |usage| usage.ram.mapped);
        self.row("prompt caches, up to", |usage| usage.ram.prompt_cache);
        self.text.push('\n');
    }

    fn heading(&mut self, title: &str) {
        let mut models: Vec<_> = self.columns.iter().filter_map(|column| column.model.as_deref()).collect();
        models.dedup();
        let whose = if models.is_empty() { String::new() } else { format!(", for {}", plain(models.join(", then "))) };
        self.line(format_args!("{BOLD}{title}{BOLD:#}{whose}"));
        let titles: String = self.columns.iter().map(|column| format!("{:>CELL_WIDTH$}", column.title)).collect();
        self.line(format_args!("  {:LABEL_WIDTH$}{titles}", ""));
    }

    fn row(&mut self, label: &str, bytes: impl Fn(&Usage) -> u64) {
        let cells: String =
            self.columns.iter().map(|column| format!("{:>CELL_WIDTH$}", Size(bytes(&column.usage)))).collect();
        self.line(format_args!("  {label:LABEL_WIDTH$}{cells}"));
    }

    fn line(&mut self, text: std::fmt::Arguments) {
        let _ = writeln!(self.text, "{text}");
    }
}
