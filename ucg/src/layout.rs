//! What the host and the kernels both read. It mirrors `include/ucr_device.h`, and a test compares them.
//!
//! A group's windows lie in one space of *symmetric offsets*. The high bits are a window's serial
//! number, which is never used again, and the low bits an offset within it.

use std::sync::atomic::AtomicU64;

use ucp::cudarc::driver::DeviceRepr;
use ucs::ErrorKind;

pub const WINDOW_BITS: u32 = 40;
/// The most windows that a group has at once. A serial number, modulo this, is the window's slot.
pub const WINDOWS: usize = 1024;
/// The most commands that are under way at once.
pub const RING: usize = 1024;
/// The most bytes of data in a command.
pub const INLINE: usize = 64;
pub const MULTICAST: u32 = u32::MAX;
pub const NO_LANE: u64 = u64::MAX;
/// As a command's peer, in a flush.
pub const ALL_PEERS: u64 = u64::MAX;

/// The communicator has logical endpoints.
pub const ENDPOINTS: u32 = 1;
/// Every rank's kernels can use atomics on every other's windows.
pub const DIRECT_ADDS: u32 = 2;
/// Every mapped peer is on this GPU and in this process.
pub const ONE_GPU: u32 = 4;

pub const PUT: u64 = 1;
pub const GET: u64 = 2;
pub const ADD_INTEGER: u64 = 3;
pub const ADD_FLOAT: u64 = 4;
pub const FLUSH: u64 = 5;
pub const WAIT: u64 = 6;
pub const BARRIER: u64 = 7;
pub const PUT_INLINE: u64 = 8;

/// The bytes of one peer's counts on one lane, and of the kernels' state in front of all those.
pub const COUNTER: usize = 64;

/// An operation for the [executor](crate::executor).
#[derive(Clone, Copy, Default)]
pub struct Command {
    pub kind: u64,
    pub peer: u64,
    /// A symmetric offset at the peer.
    pub remote: u64,
    /// A symmetric offset here, or the bits to add.
    pub local: u64,
    pub size: u64,
    /// Where to signal after a put.
    pub lane: u64,
    /// The data of a [`PUT_INLINE`].
    pub payload: Payload,
}

pub type Payload = [u64; INLINE / 8];

/// A [`Command`] in the ring. It is whole once `sequence` is its ticket plus one.
#[repr(C, align(64))]
pub struct Slot {
    pub sequence: AtomicU64,
    pub command: [AtomicU64; 7],
    pub payload: [AtomicU64; INLINE / 8],
}

/// A kernel's first failure. It is whole once `failure`, a [`result_code`], is set.
#[repr(C, align(64))]
pub struct Report {
    pub failure: AtomicU64,
    pub kind: AtomicU64,
    pub peer: AtomicU64,
    pub lane: AtomicU64,
}

/// The host memory through which kernels and their proxy talk. The counters of signals that come
/// through the proxy follow it.
#[repr(C)]
pub struct Mailbox {
    /// Every command with a lower ticket has succeeded.
    pub done: AtomicU64,
    /// The [`result_code`] of the proxy's failure.
    pub abort: AtomicU64,
    pub report: Report,
    pub ring: [Slot; RING],
}

/// A window as a kernel's argument: `ucr::Window`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DeviceWindow {
    pub(crate) row: u64,
    pub(crate) base: u64,
    pub(crate) origin: u64,
    pub(crate) bytes: u64,
    pub(crate) ranks: u32,
    pub(crate) unused: u32,
}

/// A communicator as a kernel's argument: `ucr::Communicator`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct DeviceCommunicator {
    pub(crate) counters: DeviceWindow,
    pub(crate) directory: u64,
    pub(crate) mailbox: u64,
    pub(crate) timeout_ns: u64,
    pub(crate) own_rank: u32,
    pub(crate) channels: u32,
    pub(crate) barriers: u32,
    pub(crate) flags: u32,
}

// SAFETY: it is plain data with the layout that kernels expect.
unsafe impl DeviceRepr for DeviceWindow {}
// SAFETY: as above.
unsafe impl DeviceRepr for DeviceCommunicator {}
// SAFETY: as above.
unsafe impl DeviceRepr for crate::Endpoint {}

/// The `ucr_result_t` that stands for a kind of error.
pub fn result_code(kind: ErrorKind) -> u32 {
    use ErrorKind::*;
    match kind {
        InvalidInput | InvalidAddress | AccessDenied => 1,
        InvalidUsage | Rejected => 2,
        Unsupported => 3,
        TimedOut => 4,
        PeerLost | Closed | Unreachable => 5,
        OutOfResources => 6,
        _ => 7,
    }
}

/// The slot of the window that holds a symmetric offset.
pub fn slot_of(offset: u64) -> usize {
    (offset >> WINDOW_BITS) as usize % WINDOWS
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::Endpoint;

    macro_rules! fields {
        ($c:literal, $type:ty: $($field:ident),+) => {
            vec![
                (format!("sizeof({})", $c), size_of::<$type>()),
                $((format!("offsetof({}, {})", $c, stringify!($field)), offset_of!($type, $field))),+
            ]
        };
    }

    macro_rules! constants {
        ($($name:ident),+) => { vec![$((stringify!($name).to_owned(), $name as usize)),+] };
    }

    #[test]
    fn the_header_agrees() {
        let (report, command) = (offset_of!(Mailbox, report), offset_of!(Slot, command));
        let words = |c: &str, start: usize, names: &[&str]| -> Vec<_> {
            let offsets = names.iter().zip((start..).step_by(8));
            offsets.map(|(name, offset)| (format!("offsetof({c}, {name})"), offset)).collect()
        };
        let codes = [
            ("UCR_INVALID_ARGUMENT", ErrorKind::InvalidInput),
            ("UCR_INVALID_USAGE", ErrorKind::InvalidUsage),
            ("UCR_UNAVAILABLE", ErrorKind::Unsupported),
            ("UCR_TIMED_OUT", ErrorKind::TimedOut),
            ("UCR_PEER_LOST", ErrorKind::PeerLost),
            ("UCR_OUT_OF_MEMORY", ErrorKind::OutOfResources),
            ("UCR_SYSTEM_ERROR", ErrorKind::Io),
        ];
        let facts = [
            constants!(
                WINDOW_BITS,
                WINDOWS,
                RING,
                MULTICAST,
                NO_LANE,
                ENDPOINTS,
                DIRECT_ADDS,
                ONE_GPU
            ),
            constants!(PUT, GET, ADD_INTEGER, ADD_FLOAT, FLUSH, WAIT, BARRIER, PUT_INLINE, INLINE),
            fields!("ucr_endpoint_t", Endpoint: offset, id),
            fields!("ucr_device_window_t", DeviceWindow: row, base, origin, bytes, ranks),
            fields!("ucr_device_communicator_t", DeviceCommunicator: counters, directory, mailbox,
                timeout_ns, own_rank, channels, barriers, flags),
            fields!("Mailbox", Mailbox: done, abort, ring),
            fields!("Command", Slot: sequence, payload),
            words("Mailbox", report, &["failure", "kind", "peer", "lane"]),
            words("Command", command, &["kind", "peer", "remote", "local", "size", "lane"]),
            vec![("sizeof(Counter)".into(), COUNTER), ("sizeof(State)".into(), COUNTER)],
            codes.map(|(name, kind)| (name.to_owned(), result_code(kind) as usize)).into(),
        ];
        let mut source = String::from("#include <ucr_device.h>\nusing namespace ucr::detail;\n");
        for (expression, value) in facts.concat() {
            source += &format!("static_assert({expression} == {value}ull);\n");
        }
        let mut compiler = Command::new("c++")
            .args(["-std=c++17", "-fsyntax-only", "-w", "-Iinclude", "-xc++", "-"])
            .args(["-include", "../test/groups/emulation.h"])
            .stdin(Stdio::piped())
            .spawn()
            .expect("this test needs a C++ compiler");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
