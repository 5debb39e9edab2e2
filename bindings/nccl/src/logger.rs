//! Passes UCR's log to NCCL's logger, so that `NCCL_DEBUG` and `NCCL_DEBUG_FILE` govern it.

use std::ffi::CString;
use std::fmt::Debug;
use std::sync::Mutex;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Dispatch, Event, Level, Metadata, Subscriber};

use ucs::lock;

use crate::abi::{LOG_INFO, LOG_SUBSYSTEMS, LOG_TRACE, LOG_WARN, Logger};

static LOGGER: Mutex<Option<Logger>> = Mutex::new(None);

/// Sends every later line to `logger`.
pub fn install(logger: Logger) {
    if lock(&LOGGER).replace(logger).is_none() {
        // This library's copy of `tracing` is its own, so nothing else has set a subscriber.
        let _ = tracing::dispatcher::set_global_default(Dispatch::new(ToNccl));
    }
}

/// UCR's log has events and no spans.
struct ToNccl;

impl Subscriber for ToNccl {
    fn event(&self, event: &Event<'_>) {
        let level = match *event.metadata().level() {
            Level::ERROR | Level::WARN => LOG_WARN,
            Level::INFO => LOG_INFO,
            _ => LOG_TRACE,
        };
        let Some(logger) = *lock(&LOGGER) else { return };
        event.record(&mut |_: &Field, message: &dyn Debug| {
            let line = CString::new(format!("{message:?}").replace('\0', "")).unwrap_or_default();
            let (file, format) = (c"ucr".as_ptr(), c"NET/UCR : %s".as_ptr());
            // SAFETY: the format takes one string.
            unsafe { logger(level, LOG_SUBSYSTEMS, file, 0, format, line.as_ptr()) };
        });
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
