//! Settings that say what is reported, and the report of the variables that were ignored.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::{Settings, Value};
use crate::Launch;
use crate::log::{self, Level};

/// Which tables of protocols are printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProtocolInfo {
    /// None.
    Off,
    /// All, if the log's level is `debug`.
    Auto,
    /// All.
    All,
    /// Those with host memory at both ends.
    Host,
    /// Those with GPU memory at either end.
    Gpu,
}

impl Value for ProtocolInfo {
    const FORMS: &'static str = "y, n, auto, used, or a pattern such as `*tag*cuda*`";

    /// UCX's patterns choose by operation and memory. Here every operation has the same tables.
    fn parse(text: &str) -> Option<Self> {
        let text = text.to_lowercase();
        Some(match bool::parse(&text) {
            Some(false) => Self::Off,
            _ if text == "auto" => Self::Auto,
            _ if text.contains("cuda") || text.contains("gpu") => Self::Gpu,
            _ if text.contains("host") => Self::Host,
            _ => Self::All,
        })
    }
}

impl Settings {
    /// Makes the process's log follow these settings. A job's first rank then names the variables
    /// that are ignored, each of them once.
    pub fn apply_to_log(&self) {
        static NAMED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        log::set_level(self.log_level);
        log::set_destination(&self.log_file);
        let is_first_rank = || Launch::current().rank.unwrap_or(0) == 0;
        if self.ignored.is_empty() || !log::is_on(Level::Info) || !is_first_rank() {
            return;
        }
        let is_new = |name: &&String| crate::lock(&NAMED).insert(name.to_string());
        let names = self.ignored.iter().filter(is_new).map(|name| name.escape_debug().to_string());
        let names = Vec::from_iter(names).join(", ");
        if !names.is_empty() {
            crate::log!(Info, "set, but without meaning here: {names}");
        }
    }
}
