//! Any URL that takes JSON.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::secret::Secret;
use super::web::Endpoint;
use super::{Alert, Channel, Failure, clip};
use crate::cache;
use crate::env::Env;

/// The most that Discord takes as `content`.
const CONTENT_LIMIT: usize = 2000;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Webhook {
    /// Chat services put the token in it.
    pub(super) url: Secret,
    pub(super) authorization: Option<Secret>,
}

struct Open(Endpoint);

impl Webhook {
    pub(super) fn open(&self, env: &Env) -> Result<Box<dyn Channel>> {
        let url = self.url.reveal("url", env)?;
        let authorization = self.authorization.as_ref().map(|value| value.reveal("authorization", env)).transpose()?;
        let secrets = [url.clone()].into_iter().chain(authorization.clone()).collect();
        Ok(Box::new(Open(Endpoint { url, authorization, secrets })))
    }
}

impl Channel for Open {
    fn destination(&self) -> u64 {
        cache::hash(&self.0)
    }

    fn send(&mut self, alert: &Alert) -> Result<(), Failure> {
        // Slack shows `text` and Discord `content`. Neither may take a process's name for a mention.
        let reply = self.0.post(&json!({
            "schema": 1,
            "event": alert.kind.name(),
            "host": alert.host,
            "time": format!("{:.0}", alert.time),
            "message": alert.text,
            "text": alert.titled_text().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"),
            "content": clip(&alert.titled_text(), CONTENT_LIMIT),
            "allowed_mentions": { "parse": [] },
        }))?;
        match reply.status {
            200..300 => Ok(()),
            _ => Err(self.0.refusal(&reply, None, reply.usual_next_step())),
        }
    }
}
