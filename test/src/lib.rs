//! What UCR's cross-crate tests share: an in-memory wire, and a safe, suspicious layer over
//! [`ucp::raw`] that checks buffers and completions on every operation.

mod buffer;
mod endpoint;
pub mod fuzz;
pub mod memory;
mod operation;
mod random;
mod region;

use std::time::{Duration, Instant};

pub use buffer::{Buffer, Layout, POISON};
pub use endpoint::{ANY, Endpoint, UNSERVED, exactly, join, worker};
pub use operation::Operation;
pub use random::{Random, pattern};
pub use region::Region;

/// Whether `UCR_TEST_FULL=1` asks for the long forms of the tests.
pub fn is_full() -> bool {
    std::env::var("UCR_TEST_FULL").is_ok_and(|value| value == "1")
}

/// `quick`, or in the long forms `full`.
pub fn by_form<T>(quick: T, full: T) -> T {
    if is_full() { full } else { quick }
}

/// Repeats `attempt` until it yields something, and panics if that takes longer than `patience`.
#[track_caller]
pub fn within<T>(patience: Duration, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + patience;
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(Instant::now() < deadline, "waited in vain until {what}");
    }
}

/// How many Soft-RoCE devices there are: none, outside the guest of `contrib/with-softroce`.
pub fn soft_roce_devices() -> usize {
    std::env::var("SOFTROCE_GUEST_DEVICES").map_or(0, |count| count.parse().unwrap())
}

/// Panics, naming the first byte that differs, unless the two are equal.
#[track_caller]
pub fn assert_same(got: &[u8], wanted: &[u8], what: impl std::fmt::Display) {
    assert_eq!(got.len(), wanted.len(), "{what}: the lengths differ");
    if got != wanted {
        let at = got.iter().zip(wanted).take_while(|(got, wanted)| got == wanted).count();
        panic!("{what}: byte {at} of {} is {:#x}, not {:#x}", got.len(), got[at], wanted[at]);
    }
}
