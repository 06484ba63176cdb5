//! Requests for model files: one deadline for them all, and a token that only the hub sees.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ureq::Body;
use ureq::http::header::{AUTHORIZATION, LOCATION, RANGE};
use ureq::http::{HeaderName, Response, StatusCode, Uri};

use super::fetched::Fetched;
use crate::http;

const MAX_REDIRECTS: usize = 10;

/// Runs from the first request, so that time spent asking a tool or a driver does not count.
pub struct Deadline {
    timeout: Duration,
    start: OnceLock<Instant>,
}

impl Deadline {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, start: OnceLock::new() }
    }

    fn left(&self) -> Duration {
        self.timeout.saturating_sub(self.start.get_or_init(Instant::now).elapsed())
    }

    fn missed(&self) -> anyhow::Error {
        anyhow!("not read within {} s", self.timeout.as_secs_f64())
    }
}

pub struct Client {
    /// With no slash at its end.
    pub endpoint: String,
    pub offline: bool,
    pub fetched: Arc<Fetched>,
    token: Option<String>,
    deadline: Arc<Deadline>,
    agent: OnceLock<ureq::Agent>,
}

pub struct Answer {
    /// Where the redirects led.
    pub url: String,
    pub response: Response<Body>,
}

impl Client {
    pub fn new(
        endpoint: &str,
        token: Option<&str>,
        offline: bool,
        deadline: Arc<Deadline>,
        fetched: Arc<Fetched>,
    ) -> Self {
        let token = token.map(str::trim).filter(|token| !token.is_empty()).map(String::from);
        Self { endpoint: endpoint.into(), offline, fetched, token, deadline, agent: OnceLock::new() }
    }

    /// Follows redirects itself, to decide at each step whether the token goes along.
    pub fn get(&self, url: &str, range: Option<&Range<u64>>) -> Result<Answer> {
        ensure!(!self.offline, "not downloaded, and offline mode is on");
        let mut url = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let answer = Answer { response: self.send(&url, range)?, url };
            match answer.header(LOCATION).filter(|_| answer.response.status().is_redirection()) {
                Some(location) => url = answer.resolve(location)?,
                None => return Ok(answer),
            }
        }
        bail!("more than {MAX_REDIRECTS} redirects")
    }

    fn send(&self, url: &str, range: Option<&Range<u64>>) -> Result<Response<Body>> {
        let left = self.deadline.left();
        ensure!(!left.is_zero(), self.deadline.missed());
        let (_, host, _) = origin(url).context("not an http or https URL")?;
        let agent = self.agent.get_or_init(|| http::agent(left));
        let config = agent.get(url).config().timeout_global(Some(left)).max_redirects(0);
        let is_local = ["localhost", "127.0.0.1", "[::1]"].contains(&host.as_str());
        let mut request = if is_local { config.proxy(None) } else { config }.build();
        if let Some(range) = range {
            request = request.header(RANGE, format!("bytes={}-{}", range.start, range.end - 1));
        }
        if let Some(token) = self.token.as_ref().filter(|_| self.is_hub(url)) {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        request.call().map_err(|error| self.explain(error))
    }

    fn is_hub(&self, url: &str) -> bool {
        origin(url) == origin(&self.endpoint)
    }

    pub fn explain(&self, error: impl Into<ureq::Error>) -> anyhow::Error {
        match error.into() {
            ureq::Error::Timeout(_) => self.deadline.missed(),
            ureq::Error::Io(error) => error.into(),
            error => error.into(),
        }
    }

    /// Turns an error status into its likely cause.
    pub fn accept(&self, answer: Answer) -> Result<Answer> {
        let status = answer.response.status();
        let denied = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        let advice = match (self.is_hub(&answer.url), &self.token) {
            _ if status.is_success() => return Ok(answer),
            // The hub answers alike for a private repository and for one that does not exist.
            (true, None) if denied => "; check the name, and set HF_TOKEN if the repository is gated or private",
            (true, Some(_)) if denied => "; check the name, and that the token has access to the repository",
            (true, None) if status == StatusCode::TOO_MANY_REQUESTS => {
                "; try later, or set HF_TOKEN for a higher limit"
            }
            _ => "",
        };
        bail!("the server answered {status}{advice}")
    }
}

/// Leaves out the token.
impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("offline", &self.offline).finish_non_exhaustive()
    }
}

impl Answer {
    pub fn header(&self, name: HeaderName) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    /// A link in this answer, as a whole URL.
    pub fn resolve(&self, link: &str) -> Result<String> {
        if origin(link).is_some() {
            return Ok(link.into());
        }
        let base: Uri = self.url.parse()?;
        let (scheme, authority) = base.scheme().zip(base.authority()).context("not a whole URL")?;
        Ok(match link.as_bytes() {
            [b'/', b'/', ..] => format!("{scheme}:{link}"),
            [b'/', ..] => format!("{scheme}://{authority}{link}"),
            _ => format!("{scheme}://{authority}{}/{link}", base.path().rsplit_once('/').unwrap_or_default().0),
        })
    }
}

/// Whether it is encrypted, the host and the port; `None` unless it is an http or https URL.
pub fn origin(url: &str) -> Option<(bool, String, u16)> {
    let url: Uri = url.parse().ok()?;
    let (encrypted, usual_port) = match url.scheme_str()? {
        "https" => (true, 443),
        "http" => (false, 80),
        _ => return None,
    };
    Some((encrypted, url.host()?.to_ascii_lowercase(), url.port_u16().unwrap_or(usual_port)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_resolve_against_the_url_that_gave_them() {
        let answer =
            Answer { url: "https://hub.test/a/b?q=/1".into(), response: Response::new(Body::builder().data("")) };
        let resolved =
            ["http://cdn.test/c", "//cdn.test/c", "/c?u=http://x", "c"].map(|link| answer.resolve(link).unwrap());
        assert_eq!(
            resolved,
            ["http://cdn.test/c", "https://cdn.test/c", "https://hub.test/c?u=http://x", "https://hub.test/a/c"]
        );
    }

    #[test]
    fn scheme_host_and_port_all_make_the_origin() {
        assert_eq!(origin("https://Hub.test:443/a"), origin("https://hub.test"));
        for other in ["http://hub.test:443", "https://hub.test:8443", "https://cdn.hub.test", "ftp://hub.test"] {
            assert_ne!(origin(other), origin("https://hub.test"), "{other}");
        }
    }
}
