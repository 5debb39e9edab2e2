//! What the fuzz targets in `test/fuzz` do with an input. The tests here run them on seeded inputs
//! and on those that once failed.
//!
//! Each panics if the library misbehaves. None dials an address that comes from the input.

mod frames;
mod handshake;

pub use frames::frames;
pub use handshake::handshake;
use ucp::raw::{Atomic, AtomicOp, Remote, Width};
use ucp::{Address, Context, MemoryKind, Reach, RemoteKey, Rights, Settings, Worker};

use crate::{Buffer, Endpoint, Layout, Region};

/// Every target, by the name that `cargo fuzz` knows.
pub const TARGETS: [(&str, Target); 5] = [
    ("address", address),
    ("key", key),
    ("handshake", handshake),
    ("frames", frames),
    ("settings", settings),
];

/// Tries one input.
pub type Target = fn(&[u8]);

/// An input, read from the front. Zeros follow its end.
struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn word(&mut self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|_| self.byte()))
    }

    fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    fn size(&mut self) -> usize {
        self.choose(&[0, 1, 4, 8, 100, 4096, 9000, 20_000, 70_000])
    }
}

/// A new worker that moves only when it is called, and listens on loopback.
fn worker() -> Worker {
    thread_local!(static FIRST: Worker = crate::worker(&[
        ("UCX_TLS", "tcp"),
        ("UCR_SERVICE_THREAD", "n"),
        ("UCR_UNEXPECTED_MEMORY", "100k"),
        ("UCX_LOG_LEVEL", "fatal"),
    ]));
    FIRST.with(|first| first.context().worker().unwrap())
}

fn room(worker: &Worker, layout: Layout, len: usize) -> Buffer {
    Buffer::room(worker.context(), MemoryKind::Host, layout, len)
}

fn atomic(op: AtomicOp) -> Atomic {
    Atomic { op, width: Width::U64, operand: 1, compare: 0 }
}

/// A worker address as it is, and with a checksum that lets the rest of it be read.
pub fn address(bytes: &[u8]) {
    thread_local!(static WORKER: Worker = worker());
    let mut sealed = WORKER.with(|worker| worker.address().to_bytes()[..4].to_vec());
    sealed.extend((bytes.len() as u16).wrapping_add(10).to_le_bytes());
    sealed.extend(bytes);
    sealed.extend_from_slice(&blake3::hash(&sealed).as_bytes()[..4]);
    for address in [bytes, &sealed].into_iter().flat_map(Address::from_bytes) {
        assert_eq!(Address::from_bytes(&address.to_bytes()).as_ref(), Ok(&address));
        // An endpoint that is not used opens nothing.
        if let Ok(endpoint) = WORKER.with(|worker| worker.endpoint(&address)) {
            assert!(endpoint.id() == address.id() && endpoint.id() != 0);
            assert!(!endpoint.path(8, MemoryKind::Host, MemoryKind::Host).unwrap().connected);
        }
    }
}

/// A remote key as it is, and genuine ones with the input's changes, which are then used.
pub fn key(bytes: &[u8]) {
    if let Ok(key) = RemoteKey::from_bytes(bytes) {
        assert!(bytes.starts_with(&key.to_bytes()));
    }
    let (mut input, worker) = (Input(bytes), worker());
    let (context, endpoint) = (worker.context(), Endpoint::new(&worker, &worker));
    let regions = [
        Region::register(context, MemoryKind::Host, &[1; 5000], Rights::READ),
        Region::register(context, MemoryKind::Host, &[1; 5000], Rights::all()),
        Region::allocate(context, MemoryKind::Host, 5000, None, Rights::all()).unwrap(),
    ];
    while !input.0.is_empty() {
        let mut packed = input.choose(&regions.each_ref()).key().to_bytes();
        for _ in 0..input.byte() % 4 {
            let place = usize::from(input.byte()) % packed.len();
            packed[place] ^= input.byte();
        }
        let Ok(key) = RemoteKey::from_bytes(&packed) else { continue };
        let (len, offset) = (input.size(), input.size() as u64 + u64::from(input.byte()));
        let address = key.address().wrapping_add(offset);
        let remote = match input.byte() % 4 {
            0 => Remote::Strided { address, block: input.size(), stride: input.word() as usize },
            1 => Remote::List(vec![(address, len / 2), (input.word(), len - len / 2)]),
            _ => Remote::At(address),
        };
        let buffer = room(&worker, input.choose(&Layout::ALL), len);
        let operation = match input.byte() % 3 {
            0 => endpoint.put(&key, remote, buffer),
            1 => endpoint.get(&key, remote, buffer),
            _ => endpoint.atomic(&key, address, atomic(AtomicOp::Add), None),
        };
        let flush = endpoint.flush();
        while !(operation.is_over() && flush.is_over()) {
            endpoint.progress();
        }
    }
    assert_eq!(regions[0].read(), [1; 5000], "read-only memory was written");
    assert_eq!(regions[1].read().len(), 5000);
}

/// Lines that each pick a setting with their first byte and give it the rest as its value.
pub fn settings(bytes: &[u8]) {
    let mut settings = Settings::default();
    for line in bytes.split(|&byte| byte == b'\n').filter_map(<[u8]>::split_first) {
        let name = ucs::settings::TABLE[usize::from(*line.0) % ucs::settings::TABLE.len()].name;
        let text = String::from_utf8_lossy(line.1);
        if let Err(error) = settings.set(name, &text) {
            assert!(error.to_string().contains(name), "{error}");
        }
        let _ = Settings::default().set(&text, "");
    }
    (settings.log_level, settings.service_thread) = (ucs::log::Level::Off, false);
    // With no worker, nothing listens wherever the settings say.
    let Ok(context) = Context::with_settings(settings) else { return };
    for paths in [Reach::Worker, Reach::Host].into_iter().filter_map(|it| context.paths(it)) {
        let table = paths.table(ucp::Case::new(MemoryKind::Host, MemoryKind::Host));
        assert!(table.at(0).start == 0 && table.at(usize::MAX).estimate(1).is_finite());
    }
}

#[cfg(test)]
mod tests {
    use crate::Random;

    #[test]
    fn a_signalled_put_drops_its_packer_before_it_completes() {
        super::frames(&[0, 0, 0, 0, 43, 10, 126, 6, 6, 0, 0, 0, 0, 39, 6]);
    }

    #[test]
    fn a_verdict_that_comes_early_is_no_way_round_the_proof() {
        let early_verdict = [0x0b, 1, 5, 0];
        for place in [0, 31, 112] {
            super::handshake(&[early_verdict, [0x5c, 0x5c, place, 0]].concat());
        }
    }

    #[test]
    fn each_target_takes_seeded_inputs() {
        for (_, target) in super::TARGETS {
            for seed in 0..if crate::is_full() { 20_000 } else { 200 } {
                let mut random = Random::new(seed);
                let len = random.up_to(if seed % 2 == 0 { 12 } else { 400 });
                target(&random.bytes(len));
            }
        }
    }
}
