//! Telling ThreadSanitizer, if the program has it, what it cannot see for itself.
//!
//! It sees this library's copies and allocations but not its locks, and would report races that are none.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::OnceLock;

type Note = unsafe extern "C" fn(file: *const c_char, line: c_int, subject: *const c_void);

/// Its annotations. The last two take no subject.
struct Sanitizer {
    after: Note,
    before: Note,
    ignore: Note,
    heed: Note,
}

fn sanitizer() -> Option<&'static Sanitizer> {
    static FOUND: OnceLock<Option<Sanitizer>> = OnceLock::new();
    // SAFETY: functions with these names have this signature, or lack only its last argument.
    let find = |name: &CStr| unsafe {
        std::mem::transmute::<*mut c_void, Option<Note>>(libc::dlsym(
            ptr::null_mut(),
            name.as_ptr(),
        ))
    };
    let find_all = || {
        Some(Sanitizer {
            after: find(c"AnnotateHappensAfter")?,
            before: find(c"AnnotateHappensBefore")?,
            ignore: find(c"AnnotateIgnoreWritesBegin")?,
            heed: find(c"AnnotateIgnoreWritesEnd")?,
        })
    };
    FOUND.get_or_init(find_all).as_ref()
}

fn note<T>(which: fn(&Sanitizer) -> Note, subject: &T) {
    if let Some(sanitizer) = sanitizer() {
        // SAFETY: an annotation only uses the address as a name.
        unsafe { which(sanitizer)(c"ucr".as_ptr(), 0, ptr::from_ref(subject).cast()) }
    }
}

/// Whether the program has it.
pub fn is_present() -> bool {
    sanitizer().is_some()
}

/// This thread has taken `lock`.
pub fn acquired<T>(lock: &T) {
    note(|it| it.after, lock);
}

/// This thread is about to give up `lock`.
pub fn releasing<T>(lock: &T) {
    note(|it| it.before, lock);
}

/// Does `work`, whose reads and writes are ordered by means of our own.
pub fn unseen<T>(work: impl FnOnce() -> T) -> T {
    note(|it| it.ignore, &());
    let result = work();
    note(|it| it.heed, &());
    result
}
