//! Loom runs the real writer and reader on a tiny ring, through every order of their steps.

use std::cell::UnsafeCell;
use std::rc::Rc;

use loom::thread;
use ucs::Span;
use uct::Header;

use super::{AtomicU32, AtomicU64, CACHE_LINE, CachePadded, INLINE, Polled, SIZE};
use super::{Memory, Reader, Share, Shared, Slot, Wake, Writer};

/// A doorbell, which remembers a ring until it is heard and never rings by itself.
#[derive(Default)]
struct Bell(loom::sync::Mutex<bool>, loom::sync::Condvar);

impl Wake for Bell {
    fn wake(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn at_each_step(&self) -> bool {
        false
    }
}

/// The doorbell as an end with no service thread has it.
struct Unserved<'a>(&'a Bell);

impl Wake for Unserved<'_> {
    fn wake(&self) {
        self.0.wake();
    }

    fn at_each_step(&self) -> bool {
        true
    }
}

impl Bell {
    fn wait(&self) {
        let mut rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.1.wait(rung).unwrap();
        }
    }
}

#[repr(C)]
struct Model {
    shared: Shared,
    rest: UnsafeCell<[u8; SIZE - size_of::<Shared>()]>,
    /// Loom cannot see payloads, so a cell stands for each of their cache lines.
    lines: Vec<loom::cell::UnsafeCell<()>>,
    reader_bell: Bell,
    writer_bell: Bell,
}

impl Model {
    fn new() -> Rc<Self> {
        let zero = || AtomicU32::new(0);
        let slot = |_| Slot {
            mark: zero(),
            code: zero(),
            word: AtomicU64::new(0),
            body: UnsafeCell::new([0; INLINE]),
        };
        Rc::new(Self {
            shared: Shared {
                freed: CachePadded(AtomicU64::new(0)),
                reader_awake: CachePadded(zero()),
                writer_blocked: CachePadded(zero()),
                note: CachePadded(AtomicU64::new(0)),
                slots: std::array::from_fn(slot),
                overhang: UnsafeCell::new([]),
            },
            rest: UnsafeCell::new([0; _]),
            lines: (0..SIZE / CACHE_LINE as usize).map(|_| Default::default()).collect(),
            reader_bell: Bell::default(),
            writer_bell: Bell::default(),
        })
    }

    fn memory(&self) -> Memory {
        // SAFETY: the first two fields are a ring, and each end holds on to the model.
        unsafe { Memory::new(Span::new(self, SIZE)) }
    }

    fn lines(&self, span: Span) -> &[loom::cell::UnsafeCell<()>] {
        let (start, line) = (span.address.addr() - self.memory().0.addr(), CACHE_LINE as usize);
        &self.lines[start / line..(start + span.len).div_ceil(line)]
    }

    fn write(&self, writer: &mut Writer, sent: usize, lengths: &[usize]) {
        for (number, &len) in (sent as u8 + 1..).zip(lengths) {
            let room = loop {
                if let Some(room) = writer.reserve(len).unwrap() {
                    break room;
                }
                writer.flush(&self.reader_bell, || false);
                if writer.arm().unwrap() {
                    self.writer_bell.wait();
                }
                writer.disarm();
            };
            self.lines(room).iter().for_each(|line| line.with_mut(|_| ()));
            // SAFETY: the room was just reserved.
            unsafe { room.address.write_bytes(number, len) };
            writer.commit(header(number), len, 0, &self.reader_bell);
        }
        writer.flush(&self.reader_bell, || false);
    }

    /// Reads every frame. With nothing to read it sleeps, or else only polls.
    fn read(&self, lengths: &[usize], sleeps: bool) {
        let mut reader = Reader::new(self.memory());
        for (number, &len) in (1..).zip(lengths) {
            let check = |found: Header, bytes: &[u8]| {
                assert_eq!((found, bytes), (header(number), &vec![number; len][..]));
            };
            loop {
                let frame = match reader.poll() {
                    Polled::Nothing => None,
                    Polled::Frame(frame) => Some(frame),
                    Polled::Unusual => reader.receive(&self.writer_bell).unwrap(),
                };
                if let Some(frame) = frame {
                    self.lines(frame.payload).iter().for_each(|line| line.with(|_| ()));
                    // SAFETY: the frame is on loan.
                    break check(frame.header, &unsafe { frame.payload.to_vec() });
                }
                if !sleeps {
                    thread::yield_now();
                    continue;
                }
                if reader.arm(&self.writer_bell) {
                    self.reader_bell.wait();
                }
                reader.disarm();
            }
        }
    }
}

fn header(number: u8) -> Header {
    Header { code: number.into(), word: number.into() }
}

fn check(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(model);
}

/// A lost wake-up shows as a deadlock, and a missing order as a race on a line or a stale header.
/// The `early` frames are written before the reader starts, which keeps the search short.
fn exchange(early: &'static [usize], late: &'static [usize], reader_sleeps: bool) {
    exchange_with(Share::default, early, late, reader_sleeps);
}

fn exchange_with(
    share: fn() -> Share,
    early: &'static [usize],
    late: &'static [usize],
    reader_sleeps: bool,
) {
    check(move || {
        let model = Model::new();
        let mut writer = Writer::new(model.memory(), share());
        model.write(&mut writer, 0, early);
        let theirs = model.clone();
        let thread = thread::spawn(move || theirs.write(&mut writer, early.len(), late));
        model.read(&[early, late].concat(), reader_sleeps);
        thread.join().unwrap();
    });
}

#[test]
fn loom_a_sleeping_reader_is_always_woken() {
    exchange(&[], &[8, 8], true);
}

/// The second frame takes the shortcut where the reader has been woken for the first.
#[test]
fn loom_a_writer_that_never_flushes_wakes_its_reader() {
    for lengths in [[8, 8], [8, 128]] {
        check(move || {
            let model = Model::new();
            let theirs = model.clone();
            let thread = thread::spawn(move || {
                let (mut writer, bell) =
                    (Writer::new(theirs.memory(), Share::default()), Unserved(&theirs.reader_bell));
                for (number, len) in (1..).zip(lengths) {
                    let bytes = vec![number; len];
                    // SAFETY: the payload is a vector, and the room is as long.
                    unsafe {
                        if !writer.send_short::<INLINE>(
                            header(number),
                            &[],
                            bytes[..].into(),
                            &bell,
                        ) {
                            Span::from(&bytes[..]).copy_to(writer.reserve(len).unwrap().unwrap());
                            writer.commit(header(number), len, 0, &bell);
                        }
                    }
                }
            });
            model.read(&lengths, true);
            thread.join().unwrap();
        });
    }
}

#[test]
fn loom_slots_wrap_while_both_ends_sleep() {
    exchange(&[8; 4], &[8], true);
}

#[test]
fn loom_bulk_bytes_wrap_while_both_ends_sleep() {
    exchange(&[128; 2], &[128], true);
}

#[test]
fn loom_a_writer_with_no_share_ends_its_laps_early_and_is_woken() {
    for reader_sleeps in [true, false] {
        exchange_with(Share::of_nothing, &[8; 2], &[8], reader_sleeps);
        exchange_with(Share::of_nothing, &[128; 2], &[128], reader_sleeps);
    }
}

#[test]
fn loom_a_reader_that_only_polls_wakes_a_blocked_writer() {
    exchange(&[8; 4], &[8], false);
    exchange(&[128; 2], &[128], false);
}
