//! Posting JSON to a service, with no secret in anything that comes back.

use std::time::Duration;

use serde_json::Value;
use ureq::Error;

use super::{Failure, NextStep, clip};
use crate::http;
use crate::secrets::HIDDEN;
use crate::size::KIB;

const TIMEOUT: Duration = Duration::from_secs(10);
const REPLY_LIMIT: u64 = 64 * KIB;
const REASON_LIMIT: usize = 200;

#[derive(Hash)]
pub struct Endpoint {
    pub url: String,
    pub authorization: Option<String>,
    /// Removed from every error message, since a service or a proxy may echo the request.
    pub secrets: Vec<String>,
}

pub struct Reply {
    pub status: u16,
    /// Null unless it is JSON.
    pub body: Value,
    retry_after: Option<u64>,
}

impl Endpoint {
    pub fn post(&self, body: &Value) -> Result<Reply, Failure> {
        // A redirect could hand the token to another host.
        let mut request = http::agent(TIMEOUT).post(&self.url).config().max_redirects(0).build();
        if let Some(authorization) = &self.authorization {
            request = request.header("Authorization", authorization);
        }
        let sent = request.content_type("application/json").send(body.to_string());
        let mut response = sent.map_err(|error| match error {
            // These quote the URL, or a part of it.
            Error::BadUri(_) | Error::Http(_) => self.failure("its URL or token is malformed", NextStep::GiveUp),
            error => self.failure(&error.to_string(), NextStep::Retry),
        })?;
        let retry_after = response.headers().get("Retry-After").and_then(|value| value.to_str().ok()?.parse().ok());
        let bytes = response.body_mut().with_config().limit(REPLY_LIMIT).read_to_vec().unwrap_or_default();
        Ok(Reply {
            status: response.status().as_u16(),
            body: serde_json::from_slice(&bytes).unwrap_or_default(),
            retry_after,
        })
    }

    /// `detail` is the service's own explanation.
    pub fn refusal(&self, reply: &Reply, detail: Option<&str>, then: NextStep) -> Failure {
        let detail = detail.map(|detail| format!(" ({detail})")).unwrap_or_default();
        self.failure(&format!("it answered {}{detail}", reply.status), then)
    }

    fn failure(&self, reason: &str, then: NextStep) -> Failure {
        let reason = self.secrets.iter().fold(reason.to_owned(), |reason, secret| reason.replace(secret, HIDDEN));
        Failure { reason: clip(&reason, REASON_LIMIT), then }
    }
}

impl Reply {
    /// What HTTP itself says to do after this failure.
    pub fn usual_next_step(&self) -> NextStep {
        match self.status {
            408 | 429 | 500.. => {
                self.retry_after.map(Duration::from_secs).map_or(NextStep::Retry, NextStep::RetryAfter)
            }
            _ => NextStep::GiveUp,
        }
    }
}
