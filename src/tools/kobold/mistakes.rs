//! Common mistakes that KoboldCpp's parser accepts, but with another meaning than the user intended.

use std::ffi::OsStr;

use anyhow::{Result, bail};

use super::config_file;
use super::options::Options;
use crate::tools::argparse::{Arity, Given, Parsed};

/// The starts of the flags whose value may well be a model or a config file.
const TAKE_FILES: &str = "--model --config --baseconfig --export --analyze --lora --mmproj --draftmodel --sd --tts
    --music --whisper --embeddings --horde --onready --prompt";
/// What llama.cpp takes after some flags that are switches here.
const SWITCH_WORDS: [&str; 7] = ["on", "off", "auto", "true", "false", "0", "1"];

/// In `-fa on`, the `on` would be the model or the port.
pub fn ensure_bare_switches(parsed: &Parsed) -> Result<()> {
    for given in parsed.flags.iter().filter(|given| given.flag.arity == Arity::Zero) {
        let next = parsed.positional_after(given).and_then(OsStr::to_str);
        if let Some(word) = next.filter(|word| SWITCH_WORDS.iter().any(|own| own.eq_ignore_ascii_case(word))) {
            bail!("`{}` takes no value in KoboldCpp; drop the `{word}` after it", given.spelling);
        }
    }
    Ok(())
}

/// In `--usecuda m.gguf`, the model is a value of the flag.
pub fn ensure_model_is_not_swallowed(options: &Options) -> Result<()> {
    let has_model = options.is_on("model_param");
    let Some((given, model)) =
        options.parsed.flags.iter().find_map(|given| Some((given, swallowed(given, has_model)?)))
    else {
        return Ok(());
    };
    let role = if given.flag.is("--benchmark") { "the file to write its report to" } else { "its own value" };
    bail!("`{}` takes {} for {role}, not for the model; put the model first", given.spelling, model.display())
}

fn swallowed(given: &Given, has_model: bool) -> Option<&OsStr> {
    let takes_files = TAKE_FILES.split_whitespace().any(|start| given.flag.name().starts_with(start));
    let is_suspect = match given.flag.arity {
        _ if given.joined => false,
        Arity::Optional | Arity::Any => true,
        _ => !has_model && given.values.len() > usize::from(takes_files),
    };
    let is_model =
        |word: &&OsStr| word.to_string_lossy().to_lowercase().ends_with(".gguf") || config_file::is_named(word);
    given.values.iter().map(AsRef::as_ref).rfind(is_model).filter(|_| is_suspect)
}
