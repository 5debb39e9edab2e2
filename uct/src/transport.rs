//! What a transport says about itself, and how its parts are opened.

use std::sync::Arc;

use ucs::os::Socket;
use ucs::{MemoryKind, Result, Span, error};

use crate::{Buffer, Device, Exposure, Interface, Port};

bitflags::bitflags! {
    /// What a transport offers and guarantees.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        /// It has a [`Channel`](crate::Channel).
        const CHANNEL = 1;
        /// It has a [`Mover`](crate::Mover).
        const MOVER = 1 << 1;
        /// It has a [`Device`].
        const DEVICE = 1 << 2;
        /// Its channel carries descriptors.
        const DESCRIPTORS = 1 << 3;
        /// Its channel lives in the kernel: each poll is a system call, and it has room again when
        /// its descriptor is writable.
        const KERNEL = 1 << 4;
        /// Its mover finishes a fetch inside the call, so the receiver can use it to take over the
        /// rest of a message from a sender that has gone quiet. It gets no progress call.
        const IMMEDIATE = 1 << 5;
        /// Its mover can [reach](crate::Mover::access) memory that the peer has [exposed](Transport::expose),
        /// with no work by the peer's processor.
        const ONE_SIDED = 1 << 6;
        /// One [poll](Interface::poll) of its interface says which connections have work.
        const MULTIPLEXED = 1 << 7;
    }
}

/// How far apart two workers are. A transport serves peers up to its own reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reach {
    /// They are the same worker.
    Worker,
    /// They share a kernel.
    Host,
    /// Anywhere.
    Network,
}

/// A linear estimate of a transfer's time, from which protocols are chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    /// Nanoseconds that a message spends on its way, while both processors are free.
    pub latency: f64,
    /// Nanoseconds of a processor's time for each message.
    pub overhead: f64,
    /// Bytes per nanosecond, which is GB/s.
    pub bandwidth: f64,
}

/// A transport's description of itself.
#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    /// Its name, which is the same on every peer.
    pub name: &'static str,
    /// Other names that select it in `UCX_TLS`. A list that starts with `^` leaves it out by its own
    /// name, or by ruling out every transport of UCX's that is named here.
    pub aliases: &'static [&'static str],
    /// What it offers.
    pub capabilities: Capabilities,
    /// The farthest peer it serves. A channel that reaches [`Reach::Host`] is given a Unix socket,
    /// and one that reaches [`Reach::Network`] a TCP socket.
    pub reach: Reach,
    /// The memory that it works on. A mover takes any pair of these.
    pub memory: &'static [MemoryKind],
    /// Its cost.
    pub cost: Cost,
    /// The largest payload of one frame on its channel: at least [`WHOLE_FRAME`](crate::WHOLE_FRAME).
    pub max_frame: usize,
    /// The payload that keeps both ends busiest when a long message is cut into frames.
    pub fragment: usize,
}

/// The link over which a connection was set up. A channel takes it over.
#[derive(Debug)]
pub enum Control {
    /// The worker is connecting to itself.
    Myself,
    /// A connected socket on which both ends have proven who they are, with nothing of that
    /// exchange left to read or write. Its hang-up is the peer's death notice.
    Socket(Socket),
}

/// What is known of the worker at the other end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// This worker's incarnation id. Comparing the two ids gives both ends the same order.
    pub local_id: u64,
    /// The peer's incarnation id: random, and never used again.
    pub id: u64,
    /// How logs and errors name it.
    pub identity: ucs::Identity,
    /// How far away it is.
    pub reach: Reach,
    /// Whether it lives in this process.
    pub same_process: bool,
    /// Its process, where the kernel has said so.
    pub process: Option<u32>,
    /// Whether the connection's channel carries descriptors.
    pub descriptors: bool,
}

/// One way to move data, shared by the workers of a context.
///
/// It implements the methods that its [`Capabilities`] promise.
pub trait Transport: Send + Sync {
    /// Its description.
    fn attributes(&self) -> &Attributes;

    /// A line for each device that it found, for people to read. This may be slow and may start a
    /// driver, so only diagnostics call it.
    fn describe(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// The ports of its adapters.
    fn ports(&self) -> Vec<Port> {
        Vec::new()
    }

    /// The names of those that it would take for the memory of the GPU with this PCI address, or with none for
    /// the host's.
    fn ports_for(&self, _gpu: Option<&str>) -> Vec<String> {
        Vec::new()
    }

    /// What it has done so far, as counts with names of its own.
    fn counters(&self) -> Vec<(String, u64)> {
        Vec::new()
    }

    /// Opens it for one worker, if it has a channel or a mover. An interface is also opened just to
    /// forecast a peer's paths, so this must be cheap: hardware resources are taken only with the
    /// first channel or mover that needs them.
    fn interface(&self) -> Result<Box<dyn Interface>> {
        Err(error!(Unsupported, "{} has no channel and no mover", self.attributes().name))
    }

    /// Opens a non-empty `buffer` to the one-sided operations of peers that are given the key. An
    /// atomic needs both rights.
    ///
    /// # Safety
    /// Until the result is dropped, peers may `read` and `write` the buffer at any time.
    unsafe fn expose(
        &self,
        _buffer: Buffer,
        _read: bool,
        _write: bool,
    ) -> Result<Box<dyn Exposure>> {
        Err(error!(Unsupported, "{} has no one-sided operations", self.attributes().name))
    }

    /// Hears that the application has registered a non-empty `span` of host memory, so that what a
    /// transfer prepares for those pages may be kept.
    ///
    /// # Safety
    /// The same pages stay there until the result is dropped.
    unsafe fn hold(&self, _span: Span) -> Option<Box<dyn Send + Sync>> {
        None
    }

    /// The same for device memory of a kind that it works on.
    ///
    /// # Safety
    /// As for [`Transport::hold`].
    unsafe fn hold_on_device(&self, _buffer: Buffer) -> Option<Box<dyn Send + Sync>> {
        None
    }

    /// Its device.
    fn device(&self) -> Option<Arc<dyn Device>> {
        None
    }
}
