//! `OLLAMA_HOST`: `[scheme://]host[:port][/path]`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::variables;
use crate::env::Env;

const DEFAULT_PORT: u16 = 11434;

#[derive(Debug)]
pub struct Address {
    scheme: String,
    /// Without any user name or password.
    pub host: String,
    pub port: u16,
    path: String,
}

impl Address {
    pub fn of(env: &Env) -> Self {
        let text = variables::text(env, variables::HOST).unwrap_or_default().trim();
        let (scheme, rest, default_port) = match text.split_once("://") {
            Some(("http", rest)) => ("http", rest, 80),
            Some(("https", rest)) => ("https", rest, 443),
            other => ("http", other.map_or(text, |(_, rest)| rest), DEFAULT_PORT),
        };
        let rest = rest.rsplit('@').next().unwrap_or_default();
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let with_port = authority.rsplit_once(':').filter(|(host, _)| host.ends_with(']') || !host.contains(':'));
        let (host, port) = with_port.unwrap_or((authority, ""));
        Self {
            scheme: scheme.into(),
            host: host.trim_matches(['[', ']']).into(),
            port: port.parse().unwrap_or(default_port),
            path: path.trim_end_matches('/').into(),
        }
    }

    /// The server's URL, if it is on this machine. No name is looked up to find out.
    pub fn local_url(&self) -> Option<String> {
        let host = match self.host.parse() {
            _ if self.host.eq_ignore_ascii_case("localhost") => format!("localhost:{}", self.port),
            _ if self.host.is_empty() => self.socket(Ipv4Addr::LOCALHOST.into()),
            Ok(IpAddr::V4(Ipv4Addr::UNSPECIFIED)) => self.socket(Ipv4Addr::LOCALHOST.into()),
            Ok(IpAddr::V6(Ipv6Addr::UNSPECIFIED)) => self.socket(Ipv6Addr::LOCALHOST.into()),
            // Only this machine's own addresses can be bound.
            Ok(ip) if IpAddr::is_loopback(&ip) || UdpSocket::bind((ip, 0)).is_ok() => self.socket(ip),
            _ => return None,
        };
        Some(format!("{}://{host}{}", self.scheme, self.path))
    }

    fn socket(&self, ip: IpAddr) -> String {
        SocketAddr::new(ip, self.port).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(value: &str) -> Option<String> {
        Address::of(&Env::from_iter([("OLLAMA_HOST", value)])).local_url()
    }

    #[test]
    fn every_form_of_a_local_address_gives_a_url() {
        for (value, expected) in [
            ("", "http://127.0.0.1:11434"),
            (":8080", "http://127.0.0.1:8080"),
            ("\"0.0.0.0\"", "http://127.0.0.1:11434"),
            ("::", "http://[::1]:11434"),
            ("[::1]:9000", "http://[::1]:9000"),
            ("http://localhost/ollama/", "http://localhost:80/ollama"),
            ("https://me:secret@127.0.0.1", "https://127.0.0.1:443"),
            ("127.0.0.1:99999", "http://127.0.0.1:11434"),
        ] {
            assert_eq!(url(value).as_deref(), Some(expected), "{value}");
        }
    }

    #[test]
    fn a_named_host_is_another_machine() {
        assert_eq!(url("gpu-box.invalid:11434"), None);
    }
}
