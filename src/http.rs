//! The one HTTP client.

use std::time::Duration;

use ureq::config::ConfigBuilder;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Each request gets `timeout` in all. An error status is an answer, not an error.
pub fn agent(timeout: Duration) -> ureq::Agent {
    config(timeout).build().into()
}

/// The same for a server on this machine, which no proxy can reach.
pub fn direct_agent(timeout: Duration) -> ureq::Agent {
    config(timeout).proxy(None).build().into()
}

fn config(timeout: Duration) -> ConfigBuilder<AgentScope> {
    #[cfg(target_os = "macos")]
    let tls = TlsConfig::builder().provider(ureq::tls::TlsProvider::NativeTls);
    #[cfg(not(target_os = "macos"))]
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but the default takes the binary past 6 MB")]
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    // The system's roots, so that a company's proxy or mirror works as it does for the tools.
    let tls = tls.root_certs(RootCerts::PlatformVerifier).build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("vramguard/", env!("CARGO_PKG_VERSION")))
        .timeout_global(Some(timeout))
        .http_status_as_error(false)
}

/// Where to reach a server of this machine that listens on `host`. `None` stands for every address.
pub fn local_origin(host: Option<&str>, port: i64) -> String {
    match host {
        None | Some("0.0.0.0") => format!("http://127.0.0.1:{port}"),
        Some("::") => format!("http://[::1]:{port}"),
        Some(address) if address.contains(':') => format!("http://[{address}]:{port}"),
        Some(name) => format!("http://{name}:{port}"),
    }
}
