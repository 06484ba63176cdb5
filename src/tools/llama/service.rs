//! llama-server as a service.

use super::args::Args;
use super::build::Build;
use super::config_file;
use super::flags::Role;
use crate::command::CommandLine;
use crate::env::Env;
use crate::tools::service::Service;

/// The variables are those of common/ and tools/server/ in llama.cpp 1.0.0.
pub const SERVICE: Service = Service {
    variables: "LLAMA_* GGML_* MTMD_* LLGUIDANCE_* AIP_* HF_* HUGGINGFACE_HUB_CACHE MODEL_ENDPOINT",
    own_unit: None,
    unbounded_ram,
};

/// The starts of the flags, and of their variables, that let a request run other programs.
const TOOL_FLAGS: [&str; 4] = ["--tools", "--agent", "-ag", "--mcp-servers"];
const TOOL_VARIABLES: [&str; 3] = ["LLAMA_ARG_TOOLS", "LLAMA_ARG_AGENT", "LLAMA_ARG_MCP_SERVERS"];

fn unbounded_ram(command: &CommandLine, env: &Env) -> Option<&'static str> {
    let starts =
        |word: &std::ffi::OsStr, any: &[&str]| any.iter().any(|start| word.to_string_lossy().starts_with(start));
    if command.words().any(|word| starts(word, &TOOL_FLAGS))
        || env.iter().any(|(name, _)| starts(name, &TOOL_VARIABLES))
    {
        return Some("its tools run other programs");
    }
    let first_flag = command.args.iter().position(|word| starts(word, &["-"])).unwrap_or(0);
    let config = config_file::read(env).unwrap_or_default();
    let prompt_cache = Args::parse(&Build::newest(), &config, env, &command.args, first_flag)
        .and_then(|args| args.number(Role::PromptCache, i64::MIN..=i64::MAX));
    match prompt_cache {
        Ok(mib) => mib.is_some_and(|mib| mib < 0).then_some("`--cache-ram -1` lets its prompt cache grow without end"),
        Err(_) => Some("the size of its prompt cache cannot be read"),
    }
}
