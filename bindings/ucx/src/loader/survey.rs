//! What is known of the loaded libraries, kept from one `dlopen` to the next.
//!
//! Reading them all each time would cost a program that loads hundreds the square of their number.
//! The loader adds to the end of its list, so until it unloads one only the new ones need be read.

use std::path::Path;
use std::sync::Mutex;

use super::object::{self, Object};

pub struct Survey<T> {
    /// Adds one library to what is known.
    add: fn(&mut T, &Path, &Object<'_>),
    kept: Mutex<Option<Findings<T>>>,
}

#[derive(Default)]
struct Findings<T> {
    known: T,
    libraries: usize,
    unloads: u64,
}

impl<T: Default> Survey<T> {
    pub const fn new(add: fn(&mut T, &Path, &Object<'_>)) -> Self {
        Self { add, kept: Mutex::new(None) }
    }

    /// Shows `look` the findings. A thread that meets another here starts afresh, and so never waits.
    pub fn with<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        let kept = self.kept.try_lock().ok().and_then(|mut kept| kept.take());
        let (mut findings, mut place) = (kept.unwrap_or_default(), 0);
        ucs::os::each_library(|loaded| {
            if loaded.dlpi_subs != findings.unloads {
                findings = Findings { unloads: loaded.dlpi_subs, ..Findings::default() };
            }
            place += 1;
            if place > findings.libraries {
                findings.libraries = place;
                // SAFETY: the loader is showing it.
                let (path, object) = unsafe { object::of_loaded(loaded) };
                (self.add)(&mut findings.known, path, &object);
            }
            true
        });
        let result = look(&findings.known);
        if let Ok(mut kept) = self.kept.try_lock() {
            *kept = Some(findings);
        }
        result
    }
}
