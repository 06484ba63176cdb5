//! Commands that start a tool through `uv run`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::command::CommandLine;
use crate::env::Env;

/// uv's options that take a value. If one is missing here, its value is read as the program, and no tool is recognised.
const WITH_VALUE: &str = "--allow-insecure-host --cache-dir --color --config-file --config-setting -C
    --config-settings-package --default-index --directory --env-file --exclude-newer --exclude-newer-package --extra
    --extra-index-url --find-links -f --fork-strategy --group --index --index-strategy --index-url -i
    --keyring-provider --link-mode --no-binary-package --no-build-isolation-package --no-build-package
    --no-editable-package --no-extra --no-group --no-sources-package --only-group --package --prerelease
    --prerelease-package --project --python -p --python-platform --python-preference --refresh-package
    --reinstall-package --resolution --upgrade-group --upgrade-package -P --with -w --with-editable
    --with-requirements";

/// With these the packages may be others than those installed here.
const OTHER_PACKAGES: [&str; 8] = ["--with", "-w", "--isolated", "--project", "--python", "-p", "--upgrade", "-U"];

pub struct Run<'a> {
    /// What uv starts. Its last arguments are the last of the whole command.
    pub command: CommandLine,
    options: Vec<&'a str>,
}

impl<'a> Run<'a> {
    /// Reads `uv [OPTIONS] run [OPTIONS] PROGRAM ARGS…`.
    pub fn of(typed: &'a CommandLine) -> Option<Self> {
        let (mut args, mut options) = (typed.args.iter(), Vec::new());
        let mut next_word = || loop {
            let word = args.next()?;
            let Some(option) = word.to_str().filter(|word| word.starts_with('-')) else { return Some(word) };
            options.push(option);
            if WITH_VALUE.split_whitespace().any(|name| name == option) {
                args.next();
            }
        };
        if typed.name() != "uv" || next_word()? != "run" {
            return None;
        }
        let program = next_word()?;
        let has = |names: [&str; 2]| options.iter().any(|option| names.contains(option));
        let python = ["python", "-m"].into_iter().filter(|_| has(["-m", "--module"])).map(OsString::from);
        let command = CommandLine::new(python.chain([program.clone()]).chain(args.cloned()));
        (!has(["-h", "--help"])).then_some(Self { command, options })
    }

    fn has(&self, start: &str) -> bool {
        self.options.iter().any(|option| option.starts_with(start))
    }

    /// The option or variable, if any, that gives the program another folder or other variables than ours.
    pub fn changes_surroundings(&self, env: &Env) -> Option<&'static str> {
        let option = ["--directory", "--env-file"].into_iter().find(|name| self.has(name));
        let variables = ["UV_WORKING_DIR", "UV_WORKING_DIRECTORY", "UV_ENV_FILE"];
        option.or(variables.into_iter().find(|name| env.text(name).is_some()))
    }

    /// The virtual environment that uv will use, where that is plain to see.
    pub fn environment(&self, env: &Env) -> Option<PathBuf> {
        if OTHER_PACKAGES.iter().any(|name| self.has(name)) {
            return None;
        }
        let here = std::env::current_dir().ok()?;
        let nearest = |name: &Path| here.ancestors().map(|folder| folder.join(name)).find(|path| path.exists());
        let in_project = !self.has("--no-project") && nearest("pyproject.toml".as_ref()).is_some();
        let active = env.get("VIRTUAL_ENV").filter(|_| self.has("--active") || !in_project);
        let own = env.get("UV_PROJECT_ENVIRONMENT").filter(|_| in_project);
        nearest(active.or(own).map_or(".venv".as_ref(), Path::new))
    }
}
