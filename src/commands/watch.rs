//! `vramguard watch`.

use std::io::{self, ErrorKind, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;

use anyhow::{Result, anyhow, bail, ensure};

use crate::env::Env;
use crate::machine::Sensor;
use crate::options::Options;
use crate::terminal::say;
use crate::watch::alerts::{self, Alert, Dispatcher, Kind};
use crate::watch::view::Live;
use crate::watch::{Config, Monitor, Pace, Percent, Record, Seconds};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Append the readings to this file; `-` is stdout, the default where that is no terminal
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Raise an alert when a GPU stays fuller than this [default: 90]
    #[arg(long, value_name = "PERCENT")]
    alert_above: Option<Percent>,
    /// How long it must stay there [default: 30]
    #[arg(long, value_name = "SECONDS")]
    sustain: Option<Seconds>,
    /// The time between readings [default: 1]
    #[arg(long, value_name = "SECONDS")]
    interval: Option<Seconds>,
    /// Stop after this many readings
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Send a test message to each alert channel in the config, and exit
    #[arg(long)]
    test_alerts: bool,
}

impl Args {
    fn over(&self, config: Config) -> Config {
        Config {
            csv: self.csv.clone().or(config.csv),
            alert_above: self.alert_above.unwrap_or(config.alert_above),
            sustain: self.sustain.unwrap_or(config.sustain),
            interval: self.interval.unwrap_or(config.interval),
            // Both act on a server, and here there is none of ours.
            restart_above: None,
            stop_above: None,
            ..config
        }
    }
}

pub fn run(args: &Args, options: &Options, env: &Env) -> Result<ExitCode> {
    let config = args.over(options.watch.clone());
    if args.test_alerts {
        return test_alerts(&config, env);
    }
    watch(&config, args.count, env)
}

fn watch(config: &Config, count: Option<u64>, env: &Env) -> Result<ExitCode> {
    let sensor = Sensor::new(env);
    ensure!(!sensor.read()?.gpus.is_empty(), "there is no GPU to watch");
    let (mut record, mut live) = outputs(config, env)?;
    let (messages, logged) = mpsc::channel();
    let alerts = match live {
        Some(_) => Dispatcher::start(config, env, move |line| drop(messages.send(line))),
        None => Dispatcher::start(config, env, say),
    };
    let mut monitor = Monitor::new(config, env, sensor, alerts);
    let pace = Pace::new(config.period());
    for reading in 0..count.unwrap_or(u64::MAX) {
        if reading > 0 {
            thread::sleep(pace.until_next());
        }
        let gpus = monitor.read().map(|machine| machine.gpus).unwrap_or_default();
        monitor.judge(&gpus, &[]);
        if let Some(record) = &mut record {
            let news = record.write(&gpus);
            // Whoever read our output has seen enough.
            if record.failure == Some(ErrorKind::BrokenPipe) {
                return Ok(ExitCode::SUCCESS);
            }
            news.into_iter().for_each(|line| monitor.alerts.log(line));
        }
        if let Some(live) = &mut live {
            logged.try_iter().for_each(|line| live.log(&line));
            live.draw(&gpus)?;
        }
    }
    monitor.alerts.drain();
    logged.try_iter().for_each(say);
    Ok(if record.is_some_and(|record| record.failure.is_some()) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn outputs(config: &Config, env: &Env) -> Result<(Option<Record>, Option<Live>)> {
    let has_screen = io::stdout().is_terminal() && env.text("TERM") != Some("dumb");
    let record = match config.csv.as_deref() {
        Some(path) if path != Path::new("-") => {
            let mut record = Record::new(Some(path));
            match record.open() {
                // A wrong path is a mistake to report now, but a full disk may pass.
                Err(error) if !matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
                    bail!("{}: {error}", path.display())
                }
                _ => Some(record),
            }
        }
        None if has_screen => None,
        _ => return Ok((Some(Record::new(None)), None)),
    };
    let (above, seconds) = (config.alert_above, config.sustain.0.as_secs_f64());
    let title = format!("vramguard watch: an alert after {seconds} s above {above}; Ctrl-C ends it");
    Ok((record, has_screen.then(|| Live::new(title))))
}

/// One attempt each, so that the answer comes at once.
fn test_alerts(config: &Config, env: &Env) -> Result<ExitCode> {
    let channels = alerts::channels(config, env);
    ensure!(!channels.is_empty(), "the config's [watch] section has no pushover, telegram, webhook or command");
    let alert = Alert::new(Kind::Test, "this is a test; alerts reach you here");
    let mut status = ExitCode::SUCCESS;
    for (name, channel) in channels {
        match channel.and_then(|mut channel| channel.send(&alert).map_err(|failure| anyhow!(failure.reason))) {
            Ok(()) => say(format!("the test reached {name}")),
            Err(error) => {
                say(format!("the test did not reach {name}: {error:#}"));
                status = ExitCode::FAILURE;
            }
        }
    }
    Ok(status)
}
