//! Telegram's bot API: <https://core.telegram.org/bots/api>.

use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::secret::Secret;
use super::web::Endpoint;
use super::{Alert, Channel, Failure, NextStep, clip};
use crate::cache;
use crate::env::Env;
use crate::watch::config::Scalar;

const API: &str = "https://api.telegram.org";
const TEXT_LIMIT: usize = 4096;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Telegram {
    pub(super) token: Secret,
    chat_id: Scalar,
    api: Option<String>,
}

struct Open {
    endpoint: Endpoint,
    chat: String,
}

impl Telegram {
    pub(super) fn open(&self, env: &Env) -> Result<Box<dyn Channel>> {
        let token = self.token.reveal("token", env)?;
        let url = format!("{}/bot{token}/sendMessage", self.api.as_deref().unwrap_or(API).trim_end_matches('/'));
        // An echo may encode the colon after the bot's number, so the part that matters is struck by itself too.
        let key = token.split_once(':').map(|(_, key)| key.to_owned()).filter(|key| !key.is_empty());
        let endpoint = Endpoint { url, authorization: None, secrets: [token].into_iter().chain(key).collect() };
        Ok(Box::new(Open { endpoint, chat: self.chat_id.to_string() }))
    }
}

impl Channel for Open {
    fn destination(&self) -> u64 {
        cache::hash((&self.endpoint, &self.chat))
    }

    fn send(&mut self, alert: &Alert) -> Result<(), Failure> {
        // Without a `parse_mode`, no character of the text is markup.
        let reply =
            self.endpoint.post(&json!({ "chat_id": self.chat, "text": clip(&alert.titled_text(), TEXT_LIMIT) }))?;
        if reply.body["ok"] == true {
            return Ok(());
        }
        let advice = &reply.body["parameters"];
        let then = if let Some(supergroup) = advice["migrate_to_chat_id"].as_i64() {
            self.chat = supergroup.to_string();
            NextStep::RetryAfter(self.spacing())
        } else if let Some(seconds) = advice["retry_after"].as_u64() {
            NextStep::RetryAfter(Duration::from_secs(seconds))
        } else {
            reply.usual_next_step()
        };
        Err(self.endpoint.refusal(&reply, reply.body["description"].as_str(), then))
    }

    /// A person may get a message a second; a group or a channel, twenty a minute.
    fn spacing(&self) -> Duration {
        Duration::from_secs(if self.chat.starts_with(['-', '@']) { 3 } else { 1 })
    }
}
