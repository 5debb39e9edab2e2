//! `UCX_PROTO_INFO`: printing the tables of protocols that connections use.

use std::sync::{Arc, Mutex};

use ucs::log::{self, Level};
use ucs::settings::ProtocolInfo;
use ucs::{MemoryKind, Settings, lock};

use super::{Case, Paths};

/// Prints each set of tables once, however many connections share it.
#[derive(Default)]
pub struct TablePrinter {
    printed: Mutex<Vec<Arc<Paths>>>,
}

impl TablePrinter {
    /// Hears that a connection uses `paths`, in a context that has these `kinds` of memory.
    pub fn add(&self, paths: &Arc<Paths>, kinds: &[MemoryKind], settings: &Settings) {
        let wanted = match settings.protocol_info {
            ProtocolInfo::Auto if settings.log_level == Level::Debug => ProtocolInfo::All,
            ProtocolInfo::Auto | ProtocolInfo::Off => return,
            wanted => wanted,
        };
        let mut printed = lock(&self.printed);
        if printed.iter().any(|it| Arc::ptr_eq(it, paths)) {
            return;
        }
        printed.push(paths.clone());
        drop(printed);
        for (&from, &to) in kinds.iter().flat_map(|from| kinds.iter().map(move |to| (from, to))) {
            let on_host = from == MemoryKind::Host && to == MemoryKind::Host;
            if wanted == ProtocolInfo::All || on_host == (wanted == ProtocolInfo::Host) {
                let table = paths.table(Case::new(from, to));
                log::print(format_args!("protocols over {paths} for {from} to {to}: {table}"));
            }
        }
    }
}
