//! Work requests and their completions, and how they are laid out for the device.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use rdma_sys::*;
use ucs::{Error, Result, Span};

use super::library::{check, zeroed};

/// The most messages or receives that one call posts, and the most completions that one call takes.
pub const CHAIN: usize = 16;
/// The most work requests of any kind that one call posts.
pub const LONGEST_CHAIN: usize = 64;

/// The most bytes that are ever copied into a request.
pub const LONGEST_INLINE: usize = 256;

/// Marks the id of a receive, as a failed completion does not say what kind it is.
pub(super) const RECEIVE: u64 = 1 << 63;

/// A place in a peer's memory.
#[derive(Clone, Copy, Default)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// What a datagram must bear for a queue pair to take it. A key with the highest bit needs a privilege.
pub(super) const QUEUE_KEY: u32 = 0x5543_5231;

/// A peer's queue pair for datagrams.
#[derive(Clone, Copy)]
pub struct Recipient {
    pub(super) handle: *mut ibv_ah,
    pub(super) number: u32,
}

#[derive(Clone, Copy)]
pub enum Operation {
    Send,
    SendTo(Recipient),
    Read(Remote),
    Write(Remote),
    /// A write that also completes one of the peer's receives with this number.
    WriteWithImmediate(Remote, u32),
    Add(Remote, u64),
    /// With the value expected and the one to store.
    CompareSwap(Remote, u64, u64),
}

#[derive(Clone, Copy)]
pub struct Work {
    pub operation: Operation,
    pub local: Span,
    /// The key of `local`'s region. Without one the bytes are copied as the request is posted.
    pub key: Option<u32>,
    /// Whether its success makes a completion. A failure always does.
    pub signalled: bool,
}

pub enum Completion {
    /// This many more work requests have succeeded, oldest first.
    Done(usize),
    Received {
        buffer: u32,
        len: usize,
        immediate: Option<u32>,
    },
    /// The queue pair is broken. A receive gives its `buffer` back; for other work, `done` more
    /// requests succeeded before this one.
    Failed {
        buffer: Option<u32>,
        done: usize,
        refused: bool,
        cause: Error,
    },
}

#[inline]
fn element(span: Span, key: u32) -> ibv_sge {
    ibv_sge { addr: span.address as u64, length: span.len as u32, lkey: key }
}

impl Work {
    /// The request, which points to `local`.
    #[inline]
    pub(super) fn encode(&self, id: u64, local: &mut MaybeUninit<ibv_sge>) -> ibv_send_wr {
        use ibv_wr_opcode::*;
        let mut request = zeroed!(ibv_send_wr);
        request.wr_id = id;
        request.sg_list = local.write(element(self.local, self.key.unwrap_or(0)));
        // Some adapters read an element of no length as one of 2 GiB.
        request.num_sge = (self.local.len > 0).into();
        if self.signalled {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        if self.key.is_none() && self.local.len > 0 {
            request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        let rdma = |at: Remote| wr_t { rdma: rdma_t { remote_addr: at.address, rkey: at.key } };
        let atomic = |at: Remote, compare_add, swap| wr_t {
            atomic: atomic_t { remote_addr: at.address, rkey: at.key, compare_add, swap },
        };
        (request.opcode, request.wr) = match self.operation {
            Operation::Send => (IBV_WR_SEND, rdma(Remote::default())),
            Operation::SendTo(Recipient { handle, number }) => {
                let ud = ud_t { ah: handle, remote_qpn: number, remote_qkey: QUEUE_KEY };
                (IBV_WR_SEND, wr_t { ud })
            }
            Operation::Read(at) => (IBV_WR_RDMA_READ, rdma(at)),
            Operation::Write(at) => (IBV_WR_RDMA_WRITE, rdma(at)),
            Operation::WriteWithImmediate(at, number) => {
                request.imm_data_invalidated_rkey_union.imm_data = number.to_be();
                (IBV_WR_RDMA_WRITE_WITH_IMM, rdma(at))
            }
            Operation::Add(at, operand) => (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(at, operand, 0)),
            Operation::CompareSwap(at, old, new) => {
                (IBV_WR_ATOMIC_CMP_AND_SWP, atomic(at, old, new))
            }
        };
        request
    }
}

/// Hands numbered buffers to `post`, in chains.
pub(super) fn post_receives(
    mut buffers: impl Iterator<Item = (u32, Span, u32)>,
    post: impl Fn(*mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
) -> Result<()> {
    loop {
        let mut chain = [MaybeUninit::<(ibv_recv_wr, ibv_sge)>::uninit(); CHAIN];
        let mut first = null_mut();
        for (entry, (number, span, key)) in chain.iter_mut().zip(&mut buffers) {
            let (wr_id, num_sge) = (RECEIVE | u64::from(number), (span.len > 0).into());
            let request = ibv_recv_wr { wr_id, next: first, sg_list: null_mut(), num_sge };
            let (request, local) = entry.write((request, element(span, key)));
            request.sg_list = local;
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        check(post(first, &mut null_mut()), "post a receive")?;
    }
}
