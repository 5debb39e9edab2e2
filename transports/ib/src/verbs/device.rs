//! An open adapter, and the objects that its queue pairs share: regions, windows, receive queues.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rdma_sys::*;
use ucs::os::page_size;
use ucs::{OsContext, Result, Span, error};

use super::library::{AsyncEvent, Library, Owned, RegisterDmaBuf, check, text, zeroed};
use super::work::post_receives;
use crate::counters::Counters;

/// On RoCE v2 a route's LID chooses the UDP source port, which is at least this.
pub(super) const SOURCE_PORTS: u16 = 0xc000;

/// What may be done with registered memory. Reading it locally is always allowed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Access(pub(super) u32);

impl Access {
    pub const NONE: Self = Self(0);
    pub const LOCAL_WRITE: Self = Self(ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0);
    pub const REMOTE_READ: Self = Self(ibv_access_flags::IBV_ACCESS_REMOTE_READ.0);
    pub const REMOTE_WRITE: Self = Self(ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0);
    pub const REMOTE_ATOMIC: Self = Self(ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC.0);
    pub const WINDOWS: Self = Self(ibv_access_flags::IBV_ACCESS_MW_BIND.0);
    /// The adapter's writes may pass each other on their way to memory. A read or a completion passes none.
    pub const RELAXED: Self = Self(1 << 20);

    pub fn contains(self, others: Self) -> bool {
        self.0 & others.0 == others.0
    }

    /// These rights, and with `wanted` the `others` too.
    pub fn with(self, others: Self, wanted: bool) -> Self {
        Self(self.0 | if wanted { others.0 } else { 0 })
    }
}

/// An asynchronous event that concerns a whole port.
pub enum PortEvent {
    Up(u8),
    Down(u8),
    /// The adapter has failed, and every port with it.
    Fatal,
    /// Anything else. What it does to a connection shows in that connection's completions.
    Other(String),
}

/// An adapter with one protection domain.
pub struct Device {
    pub(super) domain: Owned<ibv_pd>,
    pub(super) context: Owned<ibv_context>,
    pub(super) library: &'static Library,
    pub(super) limits: ibv_device_attr,
    pub name: String,
    pub counters: Arc<Counters>,
    /// Whether it has reported a fatal error. It then makes no completions, not even failed ones.
    has_failed: AtomicBool,
    has_windows: bool,
}

pub(super) fn set_nonblocking(descriptor: BorrowedFd<'_>) -> Result<()> {
    fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop).os("set O_NONBLOCK")
}

impl Device {
    /// # Safety
    /// `listed` is an entry of a device list that has not been freed.
    pub(super) unsafe fn open(
        library: &'static Library,
        listed: *mut ibv_device,
        counters: Arc<Counters>,
    ) -> Result<Self> {
        let mut limits = zeroed!(ibv_device_attr);
        // SAFETY: each call gets a live object, and its result is paired with its destructor.
        let mut device = unsafe {
            let context = (library.open_device)(listed);
            let context = Owned::new(context, library.close_device, "open the device")?;
            check((library.query_device)(context.raw(), &mut limits), "query the device")?;
            let domain = (library.alloc_pd)(context.raw());
            let domain = Owned::new(domain, library.dealloc_pd, "make a protection domain")?;
            let name = text((*listed).name.as_ptr());
            Self {
                domain,
                context,
                library,
                limits,
                name,
                counters,
                has_failed: false.into(),
                has_windows: false,
            }
        };
        set_nonblocking(device.events())?;
        // Some drivers claim windows that their library cannot make.
        let claims_windows =
            limits.device_cap_flags & ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW.0 != 0;
        device.has_windows = claims_windows && device.make_window().is_ok();
        Ok(device)
    }

    #[inline]
    pub(super) fn calls(&self) -> &ibv_context_ops {
        // SAFETY: the table is set when the device is opened, and lives as long.
        unsafe { &(*self.context.raw()).ops }
    }

    /// The most buffers that a shared receive queue can have. Without such queues it is zero.
    pub fn shared_queue_depth(&self) -> usize {
        if self.limits.max_srq > 0 { self.limits.max_srq_wr as usize } else { 0 }
    }

    pub fn has_windows(&self) -> bool {
        self.has_windows
    }

    pub fn has_atomics(&self) -> bool {
        self.limits.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE
    }

    /// Whether its atomics are atomic with the processor's, and with other adapters'.
    pub fn has_global_atomics(&self) -> bool {
        self.limits.atomic_cap == ibv_atomic_cap::IBV_ATOMIC_GLOB
    }

    /// The descriptor that is readable while there is an asynchronous event.
    pub fn events(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps it open.
        unsafe { BorrowedFd::borrow_raw((*self.context.raw()).async_fd) }
    }

    /// Has each of its queue pairs report a failure at its next poll.
    pub fn fail(&self) {
        self.has_failed.store(true, SeqCst);
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(SeqCst)
    }

    pub fn next_event(&self) -> Option<PortEvent> {
        use ibv_event_type::*;
        let mut event = zeroed!(AsyncEvent);
        // SAFETY: the event is acknowledged once, and any of its union's bytes are a valid number.
        unsafe {
            if (self.library.get_async_event)(self.context.raw(), &mut event) != 0 {
                return None;
            }
            (self.library.ack_async_event)(&mut event);
            let port = event.element.port_num as u8;
            Some(match event.kind {
                kind if kind == IBV_EVENT_PORT_ACTIVE as u32 => PortEvent::Up(port),
                kind if kind == IBV_EVENT_PORT_ERR as u32 => PortEvent::Down(port),
                kind if kind == IBV_EVENT_DEVICE_FATAL as u32 => PortEvent::Fatal,
                kind => PortEvent::Other(text((self.library.event_type_str)(kind))),
            })
        }
    }

    /// Whether it takes dma-bufs. If so it refuses a bad descriptor for being one.
    pub fn has_dma_bufs(&self) -> bool {
        // SAFETY: with no descriptor the call makes nothing.
        let refuses = |register: RegisterDmaBuf| unsafe {
            register(self.domain.raw(), 0, 0, 0, -1, 0).is_null()
        };
        self.library.reg_dmabuf_mr.is_some_and(refuses)
            && !matches!(Errno::last(), Errno::EOPNOTSUPP | Errno::EPROTONOSUPPORT | Errno::ENOTTY)
    }

    /// Pins the pages of a non-empty `span`: those of the `dma_buf`, which starts with the span's first
    /// page, if there is one and the device takes it.
    ///
    /// # Safety
    /// While the region lives, peers may do to those pages what `access` allows.
    pub unsafe fn register(
        self: &Arc<Self>,
        span: Span,
        dma_buf: Option<BorrowedFd<'_>>,
        access: Access,
    ) -> Result<Region> {
        let (domain, address) = (self.domain.raw(), span.address as u64);
        // SAFETY: the kernel checks the range, and the region is paired with its destructor.
        unsafe {
            let by_dma_buf = self.library.reg_dmabuf_mr.zip(dma_buf).map(|(register, file)| {
                let offset = address % page_size() as u64;
                register(domain, offset, span.len, address, file.as_raw_fd(), access.0)
            });
            let by_address = || match self.library.reg_mr_iova2 {
                Some(register) => register(domain, span.address, span.len, address, access.0),
                None => (self.library.reg_mr)(
                    domain,
                    span.address,
                    span.len,
                    access.0 & !Access::RELAXED.0,
                ),
            };
            let raw = by_dma_buf.filter(|raw| !raw.is_null()).unwrap_or_else(by_address);
            let raw = Owned::new(raw, self.library.dereg_mr, "register memory")?;
            self.counters.registrations.add(1);
            let (local_key, remote_key) = ((*raw.raw()).lkey, (*raw.raw()).rkey);
            Ok(Region { raw, local_key, remote_key, _device: self.clone() })
        }
    }

    /// A window that is bound to nothing.
    pub fn window(self: &Arc<Self>) -> Result<Window> {
        Ok(Window { raw: self.make_window()?, _device: self.clone() })
    }

    fn make_window(&self) -> Result<Owned<ibv_mw>> {
        let (Some(make), Some(destroy)) = (self.calls().alloc_mw, self.calls().dealloc_mw) else {
            return Err(error!(Unsupported, "{} has no memory windows", self.name));
        };
        // SAFETY: the domain is live, and the window is paired with its destructor.
        unsafe {
            let raw = make(self.domain.raw(), ibv_mw_type::IBV_MW_TYPE_1);
            Owned::new(raw, destroy, "make a memory window")
        }
    }

    /// Whether packets can be sent from this address of a RoCE port. A table may list some that they cannot.
    pub(super) fn can_send_from(&self, port: u8, (index, gid): (u8, [u8; 16])) -> bool {
        let mut route = zeroed!(ibv_ah_attr);
        (route.port_num, route.is_global, route.dlid) = (port, 1, SOURCE_PORTS);
        (route.grh.dgid.raw, route.grh.sgid_index, route.grh.hop_limit) = (gid, index, u8::MAX);
        // SAFETY: the domain is live, and the handle is paired with its destructor.
        unsafe {
            let raw = (self.library.create_ah)(self.domain.raw(), &mut route);
            Owned::new(raw, self.library.destroy_ah, "make an address handle").is_ok()
        }
    }

    pub fn shared_queue(self: &Arc<Self>, depth: usize) -> Result<SharedQueue> {
        let mut wanted = zeroed!(ibv_srq_init_attr);
        (wanted.attr.max_wr, wanted.attr.max_sge) = (depth as u32, 1);
        // SAFETY: the domain is live, and the queue is paired with its destructor.
        let raw = unsafe {
            let raw = (self.library.create_srq)(self.domain.raw(), &mut wanted);
            Owned::new(raw, self.library.destroy_srq, "make a shared receive queue")?
        };
        Ok(SharedQueue { raw, depth, device: self.clone() })
    }
}

/// Registered memory.
pub struct Region {
    pub(super) raw: Owned<ibv_mr>,
    pub local_key: u32,
    pub remote_key: u32,
    _device: Arc<Device>,
}

/// Remote access to part of a region, which can be given and taken back without the kernel.
pub struct Window {
    pub(super) raw: Owned<ibv_mw>,
    _device: Arc<Device>,
}

/// Receives that any of several queue pairs may fill.
pub struct SharedQueue {
    pub(super) raw: Owned<ibv_srq>,
    /// The most buffers that are ever posted to it.
    pub(super) depth: usize,
    device: Arc<Device>,
}

impl SharedQueue {
    /// Posts numbered buffers, each with the key of its region.
    ///
    /// # Safety
    /// Each buffer is the device's until its completion, or until the queue is dropped.
    pub unsafe fn post(&self, buffers: impl Iterator<Item = (u32, Span, u32)>) -> Result<()> {
        let post = self.device.calls().post_srq_recv.expect("the device has made this queue");
        // SAFETY: passed on to the caller.
        post_receives(buffers, |first, bad| unsafe { post(self.raw.raw(), first, bad) })
    }
}
