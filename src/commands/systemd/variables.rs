//! Which of this shell's variables a service gets. It would inherit none.

use std::ffi::OsStr;

use super::UnitKind;
use crate::guard::Guard;
use crate::tools::TOOLS;

/// Ours, and those of GPU drivers, thread pools, proxies and TLS. A `*` stands for any ending.
const FOR_EVERY_TOOL: &str = "VRAMGUARD_* CUDA_* HIP_* ROCR_* ROCM_* HSA_* GPU_DEVICE_ORDINAL VK_* RADV_* ONEAPI_*
    OMP_* KMP_* HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy
    SSL_CERT_FILE SSL_CERT_DIR CURL_CA_BUNDLE REQUESTS_CA_BUNDLE";
/// These lead to this user's programs and files, so they suit only a service that runs as this user.
const PERSONAL: &str = "PATH LD_LIBRARY_PATH LD_PRELOAD XDG_CONFIG_HOME XDG_CACHE_HOME XDG_STATE_HOME
    PYTHONPATH PYTHONHASHSEED VIRTUAL_ENV CONDA_PREFIX UV_*";

#[derive(Default)]
pub struct Variables<'a> {
    pub copied: Vec<(&'a str, &'a OsStr)>,
    /// The tool's own, but meant for its client.
    pub left_out: Vec<&'a str>,
}

pub fn of<'a>(guard: &Guard<'a>, kind: UnitKind) -> Variables<'a> {
    // A program that we do not know may start any of the tools.
    let tools = guard.tool.as_ref().map_or(&TOOLS[..], std::slice::from_ref);
    let own_unit = guard.tool.and_then(|tool| tool.service.own_unit.as_ref());
    let mut variables = Variables::default();
    for (name, value) in guard.env.iter() {
        let Some(name) = name.to_str().filter(|name| is_valid(name)) else { continue };
        let is_read = is_in(FOR_EVERY_TOOL, name)
            || tools.iter().any(|tool| is_in(tool.service.variables, name))
            || (kind != UnitKind::DropIn && guard.options.watch.secret_variables().any(|own| own == name))
            // As in `docker run -e NAME`.
            || guard.typed.args.iter().any(|word| word == name || *word == *format!("--env={name}"))
            || (kind != UnitKind::DropIn && is_in(PERSONAL, name))
            // systemd gives a system service no HOME, where models and our config are.
            || (kind == UnitKind::System && name == "HOME");
        if own_unit.is_some_and(|unit| is_in(unit.client_variables, name)) {
            variables.left_out.push(name);
        } else if is_read {
            variables.copied.push((name, value));
        }
    }
    variables
}

/// systemd takes no other name.
fn is_valid(name: &str) -> bool {
    !name.starts_with(|c: char| c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn is_in(list: &str, name: &str) -> bool {
    list.split_whitespace().any(|entry| entry.strip_suffix('*').map_or(entry == name, |start| name.starts_with(start)))
}
