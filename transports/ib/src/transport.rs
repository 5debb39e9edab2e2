//! The transport, and its thread, which hears of ports that change and of memory that is unmapped, and sends
//! lost datagrams again.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ucs::os::{self, Event, Poller};
use ucs::{MemoryKind, Result, Settings, Span, error};
use uct::{
    Attributes, Buffer, Capabilities, Cost, Device, Exposure, Interface, Port, Reach, Transport,
    WHOLE_FRAME,
};

use crate::cache::HoldId;
use crate::datagram::{Datagrams, Timers};
use crate::fabric::Fabric;
use crate::interface::RcInterface;
use crate::mover::Grant;

/// How long a control socket that may carry no data stays silent before the rails are asked instead.
const SOCKET_SILENCE: Duration = Duration::from_secs(5);

/// How often the cache asks whether memory has been freed, where nothing announces that.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

const STOP: u64 = 0;
const NEWS: u64 = 1;
const TIMER: u64 = 2;

struct Verbs {
    attributes: Attributes,
    fabric: Arc<Fabric>,
    timers: Arc<Timers<Datagrams>>,
    sockets: Box<dyn Transport>,
    /// Whether the control socket may carry a connection's data once its rails have failed.
    falls_back: bool,
    stop: Event,
    thread: Option<JoinHandle<()>>,
    forks: u32,
}

/// The transport's thread.
fn watch(fabric: &Fabric, timers: &Timers<Datagrams>, poller: &Poller) {
    let mut next_sweep = Instant::now();
    loop {
        let mut has_news = false;
        for token in poller.ready() {
            match token {
                STOP => return,
                TIMER => {
                    let now = Instant::now();
                    let due = timers.take_due(now);
                    if due.iter().filter(|datagrams| datagrams.on_timer(now)).count() > 0 {
                        fabric.failure.set();
                    }
                }
                _ => has_news = true,
            }
        }
        if has_news {
            fabric.take_events();
            fabric.cache.drop_unmapped();
        }
        if Instant::now() >= next_sweep {
            fabric.cache.sweep();
            next_sweep = Instant::now() + SWEEP_INTERVAL;
        }
        os::sleep_on(&[poller.as_fd()], fabric.cache.needs_sweeps().then_some(next_sweep));
    }
}

/// Ends a hold when it is dropped.
struct Holding {
    id: HoldId,
    fabric: Arc<Fabric>,
    forks: u32,
}

impl Drop for Holding {
    fn drop(&mut self) {
        // In a child, the cache's lock may be held by a thread that it does not have.
        if self.forks == os::fork_generation() {
            self.fabric.cache.release_hold(self.id);
        }
    }
}

pub fn open(
    settings: &Settings,
    sockets: impl FnOnce(&Settings) -> Box<dyn Transport>,
    gpu: Option<Arc<dyn Device>>,
) -> Result<Arc<dyn Transport>> {
    let (fabric, stop, poller) =
        (Arc::new(Fabric::open(settings, gpu)?), Event::new()?, Poller::new()?);
    poller.watch(&stop, STOP, false)?;
    let mut devices: Vec<_> = fabric.rails.iter().map(|rail| &rail.port.device).collect();
    devices.sort_by_key(|device| &device.name);
    devices.dedup_by_key(|device| &device.name);
    for source in devices.iter().map(|device| device.events()).chain(fabric.cache.changes()) {
        poller.watch(source, NEWS, false)?;
    }
    let timers = Arc::new(Timers::new()?);
    poller.watch(timers.descriptor(), TIMER, false)?;
    let (watched, timed) = (fabric.clone(), timers.clone());
    let thread = os::thread::spawn("ucr-ib", move || watch(&watched, &timed, &poller))?;
    let falls_back = settings.transports.selects_transport("tcp", &[]);
    let mut for_socket = settings.clone();
    if !falls_back {
        for_socket.network_timeout = settings.network_timeout.min(SOCKET_SILENCE);
    }
    let usual = fabric.best(&fabric.nearness.ranking(None));
    let rate: f64 = usual.iter().map(|&rail| fabric.rail(rail).port.rate).sum();
    let attributes = Attributes {
        name: crate::NAME,
        aliases: crate::ALIASES,
        capabilities: Capabilities::CHANNEL
            | Capabilities::MOVER
            | Capabilities::ONE_SIDED
            | Capabilities::MULTIPLEXED,
        reach: Reach::Network,
        memory: match fabric.cache.registrar.gpu() {
            Some(_) => &[MemoryKind::Host, MemoryKind::Cuda],
            None => &[MemoryKind::Host],
        },
        cost: Cost { latency: 900.0, overhead: 100.0, bandwidth: rate.max(1.0) / 8.0 },
        max_frame: WHOLE_FRAME,
        fragment: WHOLE_FRAME,
    };
    let (sockets, thread, forks) = (sockets(&for_socket), Some(thread), os::fork_generation());
    Ok(Arc::new(Verbs { attributes, fabric, timers, sockets, falls_back, stop, thread, forks }))
}

impl Transport for Verbs {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn describe(&self) -> Result<Vec<String>> {
        Ok(self.fabric.description.iter().cloned().chain([self.fabric.cache.describe()]).collect())
    }

    fn ports(&self) -> Vec<Port> {
        self.fabric.nearness.ports().to_vec()
    }

    fn ports_for(&self, gpu: Option<&str>) -> Vec<String> {
        let fabric = &self.fabric;
        let best = fabric
            .best(&fabric.nearness.ranking(gpu.filter(|_| fabric.cache.registrar.gpu().is_some())));
        best.iter().map(|&rail| fabric.rail(rail).port.name.clone()).collect()
    }

    fn counters(&self) -> Vec<(String, u64)> {
        let mut counters = self.fabric.counters.list();
        counters.push(("cached_bytes".into(), self.fabric.cache.bytes() as u64));
        for rail in &self.fabric.rails {
            let used = rail.bytes.iter().enumerate().filter(|(_, bytes)| bytes.get() > 0);
            counters.extend(
                used.map(|(pair, bytes)| (format!("bytes/{}/{pair}", rail.port.name), bytes.get())),
            );
        }
        counters
    }

    fn interface(&self) -> Result<Box<dyn Interface>> {
        let (fabric, sockets) = (self.fabric.clone(), self.sockets.interface()?);
        Ok(Box::new(RcInterface::new((fabric, &self.timers), sockets, self.falls_back)?))
    }

    unsafe fn expose(&self, buffer: Buffer, read: bool, write: bool) -> Result<Box<dyn Exposure>> {
        if !self.attributes.memory.contains(&buffer.kind) {
            return Err(error!(Unsupported, "the adapters do not reach {} memory", buffer.kind));
        } else if buffer.kind != MemoryKind::Host && !read {
            return Err(error!(
                Unsupported,
                "only a read makes an adapter's writes visible to a GPU"
            ));
        }
        // SAFETY: passed on to the caller.
        Ok(Box::new(unsafe { Grant::for_one_sided(&self.fabric, buffer, read, write) }?))
    }

    unsafe fn hold(&self, span: Span) -> Option<Box<dyn Send + Sync>> {
        // SAFETY: passed on to the caller.
        unsafe { self.hold_on_device(Buffer { span, kind: MemoryKind::Host }) }
    }

    unsafe fn hold_on_device(&self, buffer: Buffer) -> Option<Box<dyn Send + Sync>> {
        // SAFETY: passed on to the caller.
        let id = unsafe { self.fabric.cache.hold(buffer) }?;
        Some(Box::new(Holding { id, fabric: self.fabric.clone(), forks: self.forks }))
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.forks != os::fork_generation() {
            // The thread is the parent's.
            return std::mem::forget(thread);
        }
        self.stop.set();
        // A panic there has been reported already.
        thread.into_iter().for_each(|thread| _ = thread.join());
    }
}
