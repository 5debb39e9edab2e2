//! A queue pair: a reliable-connected one, or one for unreliable datagrams.
//!
//! It counts its own work, so the send queue cannot overrun however the device has rounded its
//! size, and it claims a completion entry for every request and every receive.

use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

use rdma_sys::*;
use ucs::{Result, Settings, Span, error};
use uct::Token;

use super::completion_queue::{Claim, Entry};
use super::completions::Member;
use super::destination::{Endpoint, TRIES, route};
use super::library::{Owned, check, text, zeroed};
use super::work::{QUEUE_KEY, RECEIVE, post_receives};
use super::{
    Access, Completion, Completions, LONGEST_CHAIN, LONGEST_INLINE, Port, Region, SharedQueue,
    Window, Work,
};

/// Seven would be one more, but Soft-RoCE reads it as "for ever".
const RETRIES: u8 = 6;
/// A receiver that is out of buffers is asked again every 0.64 ms, for ever.
const NOT_READY_DELAY: u8 = 12;
const NOT_READY_RETRIES: u8 = 7;
/// The vendor that Soft-RoCE states.
const SOFT_ROCE: u32 = 0xff_ffff;

/// Where a queue pair's receives come from.
#[derive(Clone, Copy)]
pub enum Receiving<'a> {
    /// Its own queue, of this depth.
    Own(usize),
    /// A queue that outlives it.
    Shared(&'a SharedQueue),
}

pub struct PairOptions<'a> {
    pub sends: usize,
    pub receiving: Receiving<'a>,
    /// The most bytes to copy into a request. It gets no more than [`LONGEST_INLINE`], or than the device grants.
    pub inline: usize,
    /// Whether the peer may read and write memory through it.
    pub one_sided: bool,
    /// Where its completions go, which is on its port's device, and what they are reported under.
    pub completions: &'a Arc<Completions>,
    pub token: Token,
}

/// Once it is dropped, the device touches no memory on its behalf.
pub struct QueuePair {
    member: Member,
    pub port: Arc<Port>,
    pub endpoint: Endpoint,
    pub inline: usize,
    depth: usize,
    posted: u64,
    completed: u64,
}

impl QueuePair {
    /// A reliable one, which is yet to be [connected](QueuePair::connect).
    pub fn new(port: &Arc<Port>, options: PairOptions<'_>) -> Result<Self> {
        let mut state = zeroed!(ibv_qp_attr);
        state.qp_access_flags = Access::NONE
            .with(Access::REMOTE_READ, options.one_sided)
            .with(Access::REMOTE_WRITE, options.one_sided)
            .with(Access::REMOTE_ATOMIC, options.one_sided && port.device.has_atomics())
            .0;
        let first = (state, ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS);
        Self::make(port, options, ibv_qp_type::IBV_QPT_RC, first)
    }

    /// One that is ready to exchange datagrams with any peer, so its completions are reported under no token.
    pub fn for_datagrams(port: &Arc<Port>, options: PairOptions<'_>) -> Result<Self> {
        use ibv_qp_attr_mask as Mask;
        let mut state = zeroed!(ibv_qp_attr);
        state.qkey = QUEUE_KEY;
        let pair = Self::make(port, options, ibv_qp_type::IBV_QPT_UD, (state, Mask::IBV_QP_QKEY))?;
        pair.enter(ibv_qp_state::IBV_QPS_RTR, zeroed!(ibv_qp_attr), Mask(0))?;
        pair.enter(ibv_qp_state::IBV_QPS_RTS, zeroed!(ibv_qp_attr), Mask::IBV_QP_SQ_PSN)?;
        Ok(pair)
    }

    /// One of this `kind`, with these `fields` of its first `state` beside the port's.
    fn make(
        port: &Arc<Port>,
        options: PairOptions<'_>,
        kind: u32,
        (mut state, fields): (ibv_qp_attr, ibv_qp_attr_mask),
    ) -> Result<Self> {
        let (device, library) = (&port.device, port.device.library);
        let mut wanted = zeroed!(ibv_qp_init_attr);
        wanted.qp_type = kind;
        (wanted.cap.max_send_wr, wanted.cap.max_send_sge) = (options.sends as u32, 1);
        let claim = match options.receiving {
            Receiving::Shared(queue) => {
                wanted.srq = queue.raw.raw();
                Claim { own: options.sends, shared: Some((wanted.srq.addr(), queue.depth)) }
            }
            Receiving::Own(receives) => {
                (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) = (receives as u32, 1);
                Claim { own: options.sends + receives, shared: None }
            }
        };
        let (mut inline, first_packet) =
            (options.inline.min(LONGEST_INLINE), ucs::os::random_id()? as u32 & 0xff_ffff);
        let token = (kind == ibv_qp_type::IBV_QPT_RC).then_some(options.token);
        let member = options.completions.join(claim, token, |queue| {
            (wanted.send_cq, wanted.recv_cq) = (queue, queue);
            // A device tells its inline limit by refusing, or by granting less.
            loop {
                wanted.cap.max_inline_data = inline as u32;
                // SAFETY: the call gets live objects, and its result is paired with its destructor.
                let made = unsafe {
                    let mut granted = wanted;
                    let raw = (library.create_qp)(device.domain.raw(), &mut granted);
                    inline = if raw.is_null() {
                        inline
                    } else {
                        inline.min(granted.cap.max_inline_data as usize)
                    };
                    Owned::new(raw, library.destroy_qp, "make a queue pair")
                };
                match made {
                    Err(_) if inline > 0 => inline /= 2,
                    made => break made,
                }
            }
        })?;
        let endpoint = Endpoint { address: port.address, number: member.number(), first_packet };
        let (depth, posted, completed) = (options.sends, 0, 0);
        let pair = Self { member, port: port.clone(), endpoint, inline, depth, posted, completed };
        (state.port_num, state.pkey_index) = (port.number, port.partition_index);
        let fields = fields | ibv_qp_attr_mask::IBV_QP_PKEY_INDEX | ibv_qp_attr_mask::IBV_QP_PORT;
        pair.enter(ibv_qp_state::IBV_QPS_INIT, state, fields)?;
        Ok(pair)
    }

    fn enter(&self, state: u32, mut with: ibv_qp_attr, fields: ibv_qp_attr_mask) -> Result<()> {
        with.qp_state = state;
        let (modify, fields) =
            (self.port.device.library.modify_qp, fields | ibv_qp_attr_mask::IBV_QP_STATE);
        // SAFETY: the queue pair is live, and the kernel checks the values.
        let mut tries =
            (0..TRIES).map(|_| unsafe { modify(self.member.raw(), &mut with, fields.0) });
        let status = tries.find(|&status| status != libc::ETIMEDOUT).unwrap_or(libc::ETIMEDOUT);
        check(status, "connect a queue pair")
    }

    /// Makes it ready to receive from `peer` and to send to it.
    pub fn connect(&self, peer: Endpoint, settings: &Settings) -> Result<()> {
        use ibv_qp_attr_mask as Mask;
        let (ours, theirs) = (self.port.address, peer.address);
        let mut state = zeroed!(ibv_qp_attr);
        state.ah_attr = route(&self.port, theirs, settings)?;
        state.path_mtu = ours.mtu.min(theirs.mtu).into();
        (state.dest_qp_num, state.rq_psn) = (peer.number, peer.first_packet);
        (state.max_dest_rd_atomic, state.min_rnr_timer) = (ours.reads, NOT_READY_DELAY);
        let fields = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(ibv_qp_state::IBV_QPS_RTR, state, fields)?;

        let mut state = zeroed!(ibv_qp_attr);
        // The device counts in powers of two of 4.096 µs.
        let ticks = settings.ib_timeout.as_secs_f64() / 4.096e-6;
        state.timeout = ticks.log2().round().clamp(1.0, 31.0) as u8;
        (state.retry_cnt, state.rnr_retry) = (RETRIES, NOT_READY_RETRIES);
        (state.sq_psn, state.max_rd_atomic) =
            (self.endpoint.first_packet, ours.reads.min(theirs.reads));
        let fields = Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(ibv_qp_state::IBV_QPS_RTS, state, fields)
    }

    /// Stops it for good. What has arrived can still be polled.
    ///
    /// An adapter may discard completions at a reset, so it is put in the error state. Soft-RoCE keeps
    /// them, and must not be: if that meets the end of a message, its kernel driver handles the packet
    /// again, and crashes if the message had several (seen in Linux 6.12).
    pub fn stop(&self) {
        let state = match self.port.device.limits.vendor_id {
            SOFT_ROCE => ibv_qp_state::IBV_QPS_RESET,
            _ => ibv_qp_state::IBV_QPS_ERR,
        };
        // Only an adapter that has stopped altogether refuses.
        let _ = self.enter(state, zeroed!(ibv_qp_attr), ibv_qp_attr_mask(0));
    }

    /// Takes the last completions of a pair that has stopped. After that it takes no receive buffer.
    ///
    /// Soft-RoCE that fails in the middle of a packet delivers it into every buffer of a shared queue,
    /// until it is reset.
    pub fn drain(&mut self) -> Vec<Completion> {
        let mut completions = Vec::new();
        self.poll(&mut completions);
        let _ = self.enter(ibv_qp_state::IBV_QPS_RESET, zeroed!(ibv_qp_attr), ibv_qp_attr_mask(0));
        self.poll(&mut completions);
        completions
    }

    /// How many more work requests it takes.
    #[inline]
    pub fn room(&self) -> usize {
        self.depth - (self.posted - self.completed) as usize
    }

    /// Posts up to [`LONGEST_CHAIN`] requests, for which there is room, with one doorbell. After an error
    /// it is not known which of them will run.
    ///
    /// # Safety
    /// Memory given with a key is the device's until the request is over or the queue pair dropped.
    #[inline]
    pub unsafe fn post(&mut self, work: impl ExactSizeIterator<Item = Work>) -> Result<()> {
        assert!(
            (1..=self.room().min(LONGEST_CHAIN)).contains(&work.len()),
            "the send queue would overrun"
        );
        let mut elements = [MaybeUninit::uninit(); LONGEST_CHAIN];
        let mut requests = [const { MaybeUninit::<ibv_send_wr>::uninit() }; LONGEST_CHAIN];
        let (mut first, device) = (null_mut(), &self.port.device);
        let mut link = &raw mut first;
        device.counters.work_requests.add_quickly(work.len());
        device.counters.doorbells.add_quickly(1);
        for ((work, element), request) in work.zip(&mut elements).zip(&mut requests) {
            self.posted += 1;
            let request: *mut _ = request.write(work.encode(self.posted, element));
            // SAFETY: both point into this call's own variables.
            unsafe { (*link, link) = (request, &raw mut (*request).next) };
        }
        let post = device.calls().post_send.expect("every device posts");
        // SAFETY: the chain is complete, and the caller vouches for its memory.
        check(unsafe { post(self.member.raw(), first, &mut null_mut()) }, "post a work request")
    }

    /// Posts numbered buffers, each with the key of its region, to its own receive queue.
    ///
    /// # Safety
    /// Each buffer is the device's until its completion, or until the queue pair is dropped.
    pub unsafe fn receive(&self, into: impl Iterator<Item = (u32, Span, u32)>) -> Result<()> {
        let post = self.port.device.calls().post_recv.expect("every device posts");
        // SAFETY: passed on to the caller.
        post_receives(into, |first, bad| unsafe { post(self.member.raw(), first, bad) })
    }

    /// Posts a signalled request that opens `span` of `region` through `window`, or with an empty
    /// span closes the window. Returns the window's new key.
    ///
    /// # Safety
    /// Peers may use `span` as `access` allows, and `region` lives while the window is open.
    pub unsafe fn bind(
        &mut self,
        window: &Window,
        region: &Region,
        span: Span,
        access: Access,
    ) -> Result<u32> {
        assert!(self.room() > 0, "the send queue would overrun");
        self.posted += 1;
        let mut request = zeroed!(ibv_mw_bind);
        (request.wr_id, request.send_flags) = (self.posted, ibv_send_flags::IBV_SEND_SIGNALED.0);
        let (addr, length) = (span.address as u64, span.len as u64);
        request.bind_info =
            ibv_mw_bind_info { mr: region.raw.raw(), addr, length, mw_access_flags: access.0 };
        let device = &self.port.device;
        let bind = device.calls().bind_mw.expect("the device has made this window");
        device.counters.work_requests.add(1);
        // SAFETY: the objects are live, and the call stores the new key in the window.
        unsafe {
            check(bind(self.member.raw(), window.raw.raw(), &mut request), "bind a memory window")?;
            Ok((*window.raw.raw()).rkey)
        }
    }

    /// Appends its completions to `into`.
    #[inline]
    pub fn poll(&mut self, into: &mut Vec<Completion>) {
        let failure = self.member.poll(|it| into.push(decode(it, &mut self.completed, &self.port)));
        if let Some(cause) = failure {
            into.push(Completion::Failed { buffer: None, done: 0, refused: false, cause });
        }
    }
}

/// What `entry` says of a queue pair on `port`, of whose requests so many had `completed`.
#[inline]
fn decode(entry: Entry, completed: &mut u64, port: &Port) -> Completion {
    use ibv_wc_status::*;
    let Entry { id, status, len, immediate } = entry;
    let buffer = (id & RECEIVE != 0).then_some(id as u32);
    let mut done = 0;
    if buffer.is_none() && id > *completed {
        done = (id - std::mem::replace(completed, id)) as usize;
    }
    match (status, buffer) {
        (IBV_WC_SUCCESS, None) => Completion::Done(done),
        (IBV_WC_SUCCESS, Some(buffer)) => {
            Completion::Received { buffer, len: len as usize, immediate }
        }
        (status, _) => {
            // SAFETY: the library has a text for every number.
            let why = unsafe { text((port.device.library.wc_status_str)(status)) };
            let refused = matches!(status, IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR);
            let cause = error!(PeerLost, "{why}");
            Completion::Failed { buffer, done: done.saturating_sub(1), refused, cause }
        }
    }
}
