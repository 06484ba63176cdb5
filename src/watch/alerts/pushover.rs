//! Pushover: <https://pushover.net/api>.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::secret::Secret;
use super::web::Endpoint;
use super::{Alert, Channel, Failure, Kind, NextStep, clip};
use crate::cache;
use crate::env::Env;

const API: &str = "https://api.pushover.net";
const TITLE_LIMIT: usize = 250;
const MESSAGE_LIMIT: usize = 1024;
/// At this priority a message repeats until it is acknowledged.
const EMERGENCY: i8 = 2;
/// Pushover blocks an address that keeps sending what it refuses.
const QUIET_AFTER_REFUSAL: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pushover {
    pub(super) token: Secret,
    pub(super) user: Secret,
    device: Option<String>,
    #[serde(default)]
    priority: i8,
    api: Option<String>,
}

struct Open {
    endpoint: Endpoint,
    /// The fields that every message has.
    envelope: Value,
    priority: i8,
}

impl Pushover {
    pub(super) fn open(&self, env: &Env) -> Result<Box<dyn Channel>> {
        ensure!((-2..=EMERGENCY).contains(&self.priority), "`priority` must be from -2 to 2");
        let (token, user) = (self.token.reveal("token", env)?, self.user.reveal("user", env)?);
        let mut envelope = json!({ "token": token, "user": user });
        if let Some(device) = &self.device {
            envelope["device"] = json!(device);
        }
        let url = format!("{}/1/messages.json", self.api.as_deref().unwrap_or(API).trim_end_matches('/'));
        let endpoint = Endpoint { url, authorization: None, secrets: vec![token, user] };
        Ok(Box::new(Open { endpoint, envelope, priority: self.priority }))
    }
}

impl Channel for Open {
    fn destination(&self) -> u64 {
        cache::hash((&self.endpoint, self.envelope.to_string()))
    }

    fn send(&mut self, alert: &Alert) -> Result<(), Failure> {
        // A recovery is never sent as urgent.
        let priority = if alert.kind == Kind::Recovered { self.priority.min(0) } else { self.priority };
        let mut body = self.envelope.clone();
        body["title"] = json!(clip(&alert.title(), TITLE_LIMIT));
        body["message"] = json!(clip(&alert.text, MESSAGE_LIMIT));
        body["timestamp"] = json!(alert.time.as_second());
        body["priority"] = json!(priority);
        if priority == EMERGENCY {
            (body["retry"], body["expire"]) = (json!(60), json!(3600));
        }
        let reply = self.endpoint.post(&body)?;
        let then = match reply.status {
            200 if reply.body["status"] == 1 => return Ok(()),
            500.. => NextStep::Retry,
            // Also 429, which here means that the month's messages are spent.
            _ => NextStep::KeepQuiet(QUIET_AFTER_REFUSAL),
        };
        Err(self.endpoint.refusal(&reply, reply.body["errors"][0].as_str(), then))
    }
}
