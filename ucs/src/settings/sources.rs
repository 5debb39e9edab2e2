//! Reading the settings from UCX's files and the environment, in UCX's order of precedence.
//!
//! For one name the environment overrides the files. Whatever their sources, a more particular
//! spelling overrides a more general one, and a name with the caller's prefix overrides both.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::hardware::Hardware;
use super::{Settings, TABLE, files, find, unknown};
use crate::Result;

impl Settings {
    /// The defaults, changed by UCX's `ucx.conf` files and then by the process's environment.
    pub fn from_environment() -> Result<Self> {
        Self::read(None, None)
    }

    /// As [`Settings::from_environment`], where with the prefix `MPI` a variable such as
    /// `MPI_UCX_TLS` overrides `UCX_TLS`.
    pub fn from_environment_with_prefix(prefix: &str) -> Result<Self> {
        Self::read(Some(prefix), None)
    }

    /// As [`Settings::from_environment_with_prefix`], with one more `file` that overrides the others
    /// if it exists.
    pub fn read(prefix: Option<&str>, file: Option<&Path>) -> Result<Self> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        let mut files = files::find();
        files.extend(file.filter(|file| file.is_file()).map(Path::to_owned));
        from_sources(files, variables, prefix)
    }
}

pub(super) fn from_sources(
    files: Vec<PathBuf>,
    variables: impl Iterator<Item = (String, String)>,
    prefix: Option<&str>,
) -> Result<Settings> {
    let (mut given, hardware) = (BTreeMap::new(), Hardware::default());
    for file in &files {
        let entries = files::read(file, &hardware).into_iter();
        given.extend(entries.map(|(name, text)| (name, (text, Some(file)))));
    }
    given.extend(variables.map(|(name, text)| (name, (text, None))));

    let mut settings = Settings::default();
    for prefix in [String::new()].into_iter().chain(prefix.map(|prefix| format!("{prefix}_"))) {
        for name in TABLE.iter().flat_map(|setting| setting.spellings().rev()) {
            let Some((text, file)) = given.get(&format!("{prefix}{name}")) else { continue };
            settings.set(name, text).map_err(|error| match file {
                Some(file) => error.context(format_args!("{file:?}")),
                None => error,
            })?;
        }
        for (name, (text, file)) in &given {
            let Some(name) = name.strip_prefix(&prefix) else { continue };
            if find(name).is_some_and(|(_, spelling)| spelling == name) {
                continue;
            }
            // The file that comes with UCX is full of its own tuning, which no user asked for.
            if name.starts_with("UCX_") && name != "UCX_CONFIG_DIR" && file.is_none() {
                settings.ignore(name, text);
            } else if name.starts_with("UCR_") && !name.starts_with("UCR_TEST_") {
                crate::log!(Warn, "{}", unknown(name));
            }
        }
    }
    settings.files = files;
    Ok(settings)
}
