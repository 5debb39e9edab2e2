//! A completion queue, and the channel on which it announces entries.
//!
//! A queue that overruns stops every queue pair on it. So each queue pair claims, before it is made,
//! an entry for everything that it can have outstanding, and the claims never exceed the queue.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use rdma_sys::*;
use ucs::Result;

use super::device::set_nonblocking;
use super::library::{Owned, check};
use super::{CHAIN, Device};

/// Where armed completion queues announce their next entry.
pub struct CompletionChannel {
    raw: Owned<ibv_comp_channel>,
    device: Arc<Device>,
}

impl CompletionChannel {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        // SAFETY: the context is live, and the channel is paired with its destructor.
        let raw = unsafe {
            let raw = (device.library.create_comp_channel)(device.context.raw());
            Owned::new(raw, device.library.destroy_comp_channel, "make a completion channel")?
        };
        let channel = Self { raw, device: device.clone() };
        set_nonblocking(channel.descriptor()).map(|()| channel)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.raw.raw()).fd) }
    }

    /// Empties the descriptor.
    pub fn take_events(&self) {
        let (library, mut queue) = (self.device.library, null_mut());
        // SAFETY: a queue is not destroyed until the events that were taken are acknowledged.
        unsafe {
            while (library.get_cq_event)(self.raw.raw(), &mut queue, &mut null_mut()) == 0 {
                (library.ack_cq_events)(queue, 1);
            }
        }
    }
}

/// The entries that one queue pair can have in a completion queue.
#[derive(Clone, Copy)]
pub struct Claim {
    /// For its own work requests.
    pub own: usize,
    /// The address and depth of its shared receive queue. A buffer is posted again only after its
    /// entry was taken, so that depth is claimed once for all who share it.
    pub shared: Option<(usize, usize)>,
}

/// The fields of an entry that have a meaning.
#[derive(Clone, Copy)]
pub struct Entry {
    pub id: u64,
    pub status: u32,
    /// These two are a successful receive's.
    pub len: u32,
    pub immediate: Option<u32>,
}

pub struct CompletionQueue {
    raw: Owned<ibv_cq>,
    claimed: usize,
    /// Each shared receive queue that is claimed for, and by how many.
    shared: Vec<(usize, usize)>,
    device: Arc<Device>,
}

impl CompletionQueue {
    /// A queue with room for `claim`, and for `wanted` entries if the device allows. It is dropped
    /// before its `channel`, and after its queue pairs.
    pub fn new(
        device: &Arc<Device>,
        channel: Option<&CompletionChannel>,
        claim: Claim,
        wanted: usize,
    ) -> Result<Self> {
        let needed = claim.own + claim.shared.map_or(0, |(_, depth)| depth);
        let entries = wanted.min(device.limits.max_cqe as usize).max(needed) as i32;
        let (library, channel) = (device.library, channel.map_or(null_mut(), |it| it.raw.raw()));
        // SAFETY: the objects are live, and the queue is paired with its destructor.
        let raw = unsafe {
            let raw = (library.create_cq)(device.context.raw(), entries, null_mut(), channel, 0);
            Owned::new(raw, library.destroy_cq, "make a completion queue")?
        };
        Ok(Self { raw, claimed: 0, shared: Vec::new(), device: device.clone() })
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.raw.raw()
    }

    /// How many entries the device has granted.
    pub fn capacity(&self) -> usize {
        // SAFETY: the queue is live, and only `grow` changes the field.
        unsafe { (*self.raw()).cqe as usize }
    }

    fn claimed_with(&self, Claim { own, shared }: Claim) -> usize {
        let new = shared.filter(|(address, _)| self.shared.iter().all(|it| it.0 != *address));
        self.claimed + own + new.map_or(0, |(_, depth)| depth)
    }

    pub fn has_room(&self, claim: Claim) -> bool {
        self.claimed_with(claim) <= self.capacity()
    }

    /// Tries to make room for `claim`, and returns whether there is. Not every device can.
    pub fn grow(&mut self, claim: Claim) -> bool {
        let (needed, most) = (self.claimed_with(claim), self.device.limits.max_cqe as usize);
        let entries = (2 * self.capacity()).max(needed).min(most);
        // SAFETY: the queue is live and keeps its entries, and nothing polls it meanwhile.
        needed <= most
            && unsafe { (self.device.library.resize_cq)(self.raw(), entries as i32) } == 0
            && self.has_room(claim)
    }

    pub fn claim(&mut self, claim: Claim) {
        self.claimed = self.claimed_with(claim);
        assert!(self.claimed <= self.capacity(), "the completion queue could overrun");
        let Some((address, _)) = claim.shared else { return };
        match self.shared.iter_mut().find(|it| it.0 == address) {
            Some((_, users)) => *users += 1,
            None => self.shared.push((address, 1)),
        }
    }

    /// Ends the claim of a queue pair that is gone, and whose entries have been taken.
    pub fn release(&mut self, Claim { own, shared }: Claim) {
        self.claimed -= own;
        let Some((address, depth)) = shared else { return };
        self.shared.retain_mut(|(known, users)| {
            *users -= usize::from(*known == address);
            self.claimed -= if *users == 0 { depth } else { 0 };
            *users > 0
        });
    }

    pub fn is_unused(&self) -> bool {
        self.claimed == 0
    }

    /// Has the next entry announced. Earlier ones must still be polled.
    pub fn arm(&self) -> Result<()> {
        let notify = self.device.calls().req_notify_cq.expect("every device notifies");
        // SAFETY: the queue is live.
        check(unsafe { notify(self.raw(), 0) }, "arm a completion queue")
    }

    /// Hands every entry to `take`, with its queue pair's number. Returns whether the queue works.
    #[inline]
    pub fn poll(&self, mut take: impl FnMut(u32, Entry)) -> bool {
        let poll = self.device.calls().poll_cq.expect("every device polls");
        let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; CHAIN];
        loop {
            // SAFETY: the batch has room for that many.
            let count = unsafe { poll(self.raw(), CHAIN as i32, batch.as_mut_ptr().cast()) };
            for filled in &batch[..count.max(0) as usize] {
                // SAFETY: the device has filled `count` entries.
                let (number, entry) = unsafe { Entry::read(filled.as_ptr()) };
                take(number, entry);
            }
            if count < CHAIN as i32 {
                return count >= 0;
            }
        }
    }
}

impl Entry {
    /// # Safety
    /// The device has filled `from`, which is to say the fields that have a meaning for it.
    #[inline]
    unsafe fn read(from: *const ibv_wc) -> (u32, Self) {
        // SAFETY: every entry has these.
        let (number, id, status) = unsafe { ((*from).qp_num, (*from).wr_id, (*from).status) };
        let mut entry = Self { id, status, len: 0, immediate: None };
        if status == ibv_wc_status::IBV_WC_SUCCESS && id & super::work::RECEIVE != 0 {
            // SAFETY: a receive that succeeded has a length and flags, which tell of an immediate.
            unsafe {
                entry.len = (*from).byte_len;
                entry.immediate = ((*from).wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0)
                    .then(|| u32::from_be((*from).imm_data_invalidated_rkey_union.imm_data));
            }
        }
        (number, entry)
    }
}
