//! The queue from a rank's kernels to its host, and the thread that serves it.
//!
//! A kernel takes a ticket from a counter in GPU memory, fills that ticket's slot of a ring in host
//! memory, and publishes it with a release. The proxy starts commands in the tickets' order, and counts
//! those that have ended, which is what frees a slot and ends a flush. It also serves the peers' commands.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::JoinHandle;
use std::time::Duration;

use ucp::raw::Registration;
use ucp::{Context, Rights};
use ucr_cuda::{Gpu, PinnedMemory};
use ucs::Result;

use crate::executor::{Executor, Ticket};
use crate::layout::{COUNTER, Command, Mailbox, RING, result_code};
use crate::polling::spin;

/// The host memory that a device communicator's kernels use.
pub struct Queue {
    /// The counters of the signals that come through the proxy. They are host memory so that a signal
    /// costs no copy to the GPU.
    pub counters: Registration,
    pub pinned: PinnedMemory,
    /// How many commands the proxy has taken.
    taken: AtomicU64,
    is_stopping: AtomicBool,
    has_stopped: AtomicBool,
}

impl Queue {
    /// `len` is that of the window of counters, which begins with the kernels' state.
    pub fn new(context: &Context, gpu: &Gpu, len: usize) -> Result<Self> {
        let start = size_of::<Mailbox>() - COUNTER;
        let pinned = gpu.pin(start + len)?;
        // SAFETY: the pages outlive the registration, and are only ever used through atomics.
        let counters = unsafe { context.register_span(pinned.span().skip(start), Rights::all()) }?;
        Ok(Self {
            counters,
            pinned,
            taken: 0.into(),
            is_stopping: false.into(),
            has_stopped: false.into(),
        })
    }

    pub fn mailbox(&self) -> &Mailbox {
        // SAFETY: the pages are long enough and aligned, and a mailbox is all atomics.
        unsafe { &*self.pinned.span().address.cast() }
    }

    /// The command with this ticket, if a kernel has published it.
    fn command(&self, ticket: u64) -> Option<Command> {
        let slot = &self.mailbox().ring[ticket as usize % RING];
        (slot.sequence.load(Acquire) == ticket + 1).then(|| {
            let [kind, peer, remote, local, size, lane, _] =
                slot.command.each_ref().map(|word| word.load(Relaxed));
            let payload = slot.payload.each_ref().map(|word| word.load(Relaxed));
            Command { kind, peer, remote, local, size, lane, payload }
        })
    }

    /// Waits until the proxy has taken the commands that are in the ring now, up to the first gap.
    /// A kernel that failed while it waited for a slot leaves one, which the proxy never passes.
    pub fn drain(&self) {
        let first = self.taken.load(Acquire);
        // A slot may have been taken and filled again since.
        let is_published = |&it: &u64| self.command(it).is_some() || it < self.taken.load(Acquire);
        let Some(last) = (first..first + RING as u64).take_while(is_published).last() else {
            return;
        };
        while self.taken.load(Acquire) <= last
            && self.mailbox().abort.load(Acquire) == 0
            && !self.has_stopped.load(Acquire)
        {
            std::thread::sleep(Duration::from_micros(10));
        }
    }

    fn serve(&self, executor: &Executor) {
        let (mailbox, mut under_way) = (self.mailbox(), VecDeque::<Arc<Ticket>>::new());
        let (mut taken, mut done) = (0, 0);
        while executor.check().is_ok() {
            // Read first, so that whatever was published before the stop is still found.
            let is_stopping = self.is_stopping.load(Acquire);
            if let Some(command) = self.command(taken) {
                match executor.start(command) {
                    Ok(ticket) => under_way.push_back(ticket),
                    Err(error) => _ = executor.fail(error),
                }
                taken += 1;
                self.taken.store(taken, Release);
            } else if is_stopping {
                return;
            } else {
                spin(&executor.worker, Duration::MAX, || {
                    self.command(taken).is_some()
                        || under_way.front().is_some_and(|ticket| ticket.is_over())
                        || executor.check().is_err()
                        || self.is_stopping.load(Relaxed)
                });
            }
            while under_way
                .pop_front_if(|ticket| ticket.is_over() && executor.check().is_ok())
                .is_some()
            {
                done += 1;
                mailbox.done.store(done, Release);
            }
        }
        // No later command is started, so no signal follows a put that failed. The peers' go on.
        if let Err(error) = executor.check() {
            mailbox.abort.store(result_code(error.kind()).into(), Release);
        }
        spin(&executor.worker, Duration::MAX, || self.is_stopping.load(Relaxed));
    }
}

/// The thread. Dropping this stops it, once it has started what is in the queue.
pub struct Proxy {
    queue: Arc<Queue>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    pub fn start(gpu: &Gpu, queue: &Arc<Queue>, executor: &Arc<Executor>) -> Result<Self> {
        /// However the thread ends, nobody waits for it afterwards.
        struct Serving(Arc<Queue>);

        impl Drop for Serving {
            fn drop(&mut self) {
                self.0.has_stopped.store(true, Release);
            }
        }

        gpu.serve_kernels()?;
        let (serving, theirs) = (Serving(queue.clone()), executor.clone());
        let thread = ucs::os::thread::spawn("ucr-proxy", move || serving.0.serve(&theirs))?;
        executor.group.0.directory.add_queue(queue);
        Ok(Self { queue: queue.clone(), thread: Some(thread) })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.queue.is_stopping.store(true, Release);
        // A panic there has been reported already.
        self.thread.take().into_iter().for_each(|thread| _ = thread.join());
    }
}
