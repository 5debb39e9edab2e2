//! A mover's ends, driven as a worker drives them, and buffers of every kind that it works on.
//!
//! An end makes progress only when it has asked to, or its interface has woken and reports it. So one
//! that forgets to ask hangs its case.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Poll, Wake, Waker};
use std::time::Instant;

use ucs::{MemoryKind, Result, Span};
use uct::{
    Allocation, Buffer, Device, Fetch, Interface, MAX_KEY, Mover, Piece, Report, Sleep, Token,
    TransferId,
};

use crate::eventually;
use crate::subject::Subject;
use crate::watch::Watch;

/// Memory of any kind.
pub struct Memory {
    pub buffer: Buffer,
    _host: Vec<u8>,
    device: Option<(Arc<dyn Device>, Box<dyn Allocation>)>,
}

impl Memory {
    pub fn new(subject: &Subject, kind: MemoryKind, bytes: &[u8]) -> Self {
        let device = (kind != MemoryKind::Host).then(|| {
            let device = subject.device.clone().expect("its memory needs a device");
            let allocation = device.allocate(kind, bytes.len()).unwrap();
            (device, allocation)
        });
        let mut host = vec![0; if device.is_some() { 0 } else { bytes.len() }];
        let span = match &device {
            Some((_, allocation)) => allocation.span().take(bytes.len()),
            None => Span::new(host.as_mut_ptr(), bytes.len()),
        };
        let memory = Self { buffer: Buffer { span, kind }, _host: host, device };
        memory.write(bytes);
        memory
    }

    pub fn write(&self, bytes: &[u8]) {
        self.copy(Piece { from: bytes.into(), to: self.buffer.span.take(bytes.len()) });
    }

    pub fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.buffer.span.len];
        self.copy(Piece { from: self.buffer.span, to: bytes.as_mut_slice().into() });
        bytes
    }

    fn copy(&self, piece: Piece) {
        let Some((device, _)) = &self.device else {
            // SAFETY: one side is this memory, and the other a slice that the caller borrows.
            unsafe { piece.from.copy_to(piece.to) };
            return;
        };
        // SAFETY: as above, and the copy is waited for.
        let mut copy = unsafe { device.copy(&[piece]) }.unwrap();
        eventually("a copy ends", || ready(copy.poll())).unwrap();
    }

    /// `len` bytes of it, from `start`.
    pub fn part(&self, start: usize, len: usize) -> Buffer {
        Buffer { span: self.buffer.span.skip(start).take(len), ..self.buffer }
    }
}

fn ready<T>(poll: Poll<T>) -> Option<T> {
    if let Poll::Ready(value) = poll { Some(value) } else { None }
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

const TOKEN: Token = 7;

struct End {
    mover: Box<dyn Mover>,
    interface: Box<dyn Interface>,
    watch: Watch,
    is_armed: bool,
    reports: Vec<Report>,
    /// Set by the waker, and by each call that must be followed by progress.
    due: Arc<Flag>,
    sleep: Sleep,
    closed: bool,
}

impl End {
    /// Whether the interface reports the mover. It is left armed as soon as it agrees.
    fn is_reported(&mut self) -> bool {
        let mut tokens = Vec::new();
        if self.watch.take_news() {
            self.interface.notified();
            self.is_armed = false;
        }
        if !self.is_armed {
            self.interface.poll(&mut tokens);
            self.is_armed = self.interface.arm();
        }
        tokens.contains(&TOKEN)
    }

    fn touch(&mut self) -> (&mut dyn Mover, &mut Vec<Report>) {
        self.due.0.store(true, SeqCst);
        (&mut *self.mover, &mut self.reports)
    }
}

/// An offer as the receiver knows it.
#[derive(Clone)]
pub struct Offer {
    pub id: TransferId,
    pub key: Vec<u8>,
}

/// A sending and a receiving end, which for a worker's mover to itself are the same. Memory given
/// to them is declared before them, so that it outlives them.
pub struct Movers {
    ends: Vec<End>,
    last_id: TransferId,
    started: HashSet<TransferId>,
    /// How each fetch ended: `Ok` with its result, or `Err` if it was declined.
    outcomes: HashMap<TransferId, Result<Result<()>>>,
}

impl Movers {
    pub fn new(subject: &Subject) -> Self {
        let open = |side| {
            let (mut interface, watch) = (subject.interface(), Watch::new());
            interface.descriptor().into_iter().for_each(|it| watch.add(it, false));
            // As a worker does whose other connections are idle.
            let is_armed = interface.arm();
            let mover = interface.mover(&subject.peer(side), TOKEN).unwrap();
            End {
                mover,
                interface,
                watch,
                is_armed,
                reports: Vec::new(),
                due: Arc::default(),
                sleep: Sleep::Yes,
                closed: false,
            }
        };
        let (started, outcomes) = Default::default();
        Self { ends: (0..subject.ends()).map(open).collect(), last_id: 1 << 40, started, outcomes }
    }

    /// Lets the ends change roles.
    pub fn reverse(&mut self) {
        self.ends.reverse();
    }

    fn receiver(&mut self) -> &mut End {
        self.ends.last_mut().unwrap()
    }

    pub fn offer(&mut self, from: Buffer) -> Offer {
        self.last_id += 1;
        let (mover, reports) = self.ends[0].touch();
        let mut key = b"envelope".to_vec();
        // SAFETY: the memory outlives the movers.
        unsafe { mover.offer(self.last_id, from, &mut key, reports) }.unwrap();
        let key = key.strip_prefix(b"envelope").expect("the key is appended").to_vec();
        assert!(key.len() <= MAX_KEY);
        self.route();
        Offer { id: self.last_id, key }
    }

    pub fn release(&mut self, offer: &Offer) {
        self.ends[0].touch().0.release(offer.id);
    }

    pub fn fetch(&mut self, offer: &Offer, offset: usize, to: Buffer) -> TransferId {
        self.last_id += 1;
        let fetch = Fetch { id: self.last_id, offer: offer.id, key: &offer.key, offset, to };
        self.started.insert(fetch.id);
        let (mover, reports) = self.receiver().touch();
        // SAFETY: the memory outlives the movers.
        unsafe { mover.fetch(fetch, reports) };
        fetch.id
    }

    /// Whether the receiver's last call reported the end of fetch `id`.
    pub fn has_just_fetched(&mut self, id: TransferId) -> bool {
        matches!(self.receiver().reports.last(), Some(Report::Fetched(of, _)) if *of == id)
    }

    /// Hands the receiver a notice that its peer did not write.
    pub fn inject(&mut self, bytes: &[u8]) -> Result<()> {
        let (mover, reports) = self.receiver().touch();
        mover.notice(bytes, None, reports)
    }

    /// Delivers notices in order, and notes the fetches that have ended.
    fn route(&mut self) {
        for side in 0..self.ends.len() {
            for report in std::mem::take(&mut self.ends[side].reports) {
                let (id, outcome) = match report {
                    Report::Fetched(id, result) => (id, Ok(result)),
                    Report::Declined(id, reason) => (id, Err(reason)),
                    Report::Signal(_) => panic!("a signal came, and no put was made"),
                    Report::Notice(bytes, descriptor) => {
                        assert!(bytes.len() <= MAX_KEY);
                        let peer = self.ends.iter_mut().nth_back(side).unwrap();
                        if !peer.closed {
                            let (mover, reports) = peer.touch();
                            mover.notice(&bytes, descriptor, reports).unwrap();
                        }
                        continue;
                    }
                };
                assert!(self.started.remove(&id), "fetch {id} ended twice, or never began");
                self.outcomes.insert(id, outcome);
            }
        }
    }

    /// One round of progress. Returns whether an end wanted it at once.
    pub fn step(&mut self) -> bool {
        let mut busy = false;
        for end in self.ends.iter_mut().filter(|end| !end.closed) {
            let due = end.is_reported() | end.due.0.swap(false, SeqCst) || end.sleep == Sleep::No;
            if due || matches!(end.sleep, Sleep::Until(time) if time <= Instant::now()) {
                end.sleep = end.mover.progress(&Waker::from(end.due.clone()), &mut end.reports);
            }
            busy |= due;
        }
        self.route();
        busy
    }

    /// How fetch `id` ended, if it has. An error says that it was declined.
    pub fn outcome(&mut self, id: TransferId) -> Option<Result<Result<()>>> {
        self.step();
        self.outcomes.remove(&id)
    }

    pub fn finish(&mut self, id: TransferId) {
        let outcome = eventually("a fetch ends", || self.outcome(id));
        outcome.expect("the fetch was declined").expect("the fetch failed");
    }

    pub fn close_sender(&mut self) {
        Self::close(&mut self.ends[0]);
    }

    pub fn close_receiver(&mut self) {
        Self::close(self.receiver());
    }

    fn close(end: &mut End) {
        if !std::mem::replace(&mut end.closed, true) {
            eventually("the close is ready", || ready(end.mover.close()));
        }
    }
}

impl Drop for Movers {
    fn drop(&mut self) {
        self.ends.iter_mut().for_each(Self::close);
    }
}
