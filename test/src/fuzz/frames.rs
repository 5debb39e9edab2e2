//! A worker starts operations of every kind, and its peer sends whatever frames the input describes.
//!
//! A malformed frame ends the connection, so most frames have a real one's shape and name real requests.

use std::sync::{Arc, Mutex};

use ucp::raw::{ActiveFlags, ActiveMessage, AtomicOp, Match, Payload, Remote};
use ucp::{MemoryKind, Rights, Span};
use uct::{Channel, Frame, Header};

use super::{Input, atomic, room, worker};
use crate::memory::{Options, Wire};
use crate::{Endpoint, Layout, Operation, Region};

const REGION: usize = 80_000;
static FILLER: [u8; 70_000] = [7; 70_000];

/// A frame's kind, the details that it may have, and its word, prefix and body in the letters of [`spell`].
const SHAPES: [(u8, &[u8], [&str; 3]); 20] = [
    (1, &[0, 0, 1, 2], ["b", "", "f"]),
    (1, &[3], ["b", "ka", "f"]),
    (1, &[5], ["n", "", "f"]),
    (2, &[0, 0, 1, 2], ["b", "", "nsbbb"]),
    (2, &[3], ["b", "ka", "nsbbb"]),
    (2, &[3], ["b", "kbass", "nsbbb"]),
    (2, &[4], ["r", "", "nsbbb"]),
    (3, &[0], ["r", "", "n"]),
    (4, &[0], ["r", "", "nsbbb"]),
    (5, &[0], ["r", "", "f"]),
    (6, &[0, 0, 1, 5], ["r", "", ""]),
    (7, &[0], ["n", "", ""]),
    (8, &[0, 1, 2, 3, 4, 5, 6], ["s", "", ""]),
    (9, &[0, 1, 2], ["s", "", ""]),
    (10, &[0, 1], ["n", "ka", "s"]),
    (10, &[0, 1], ["n", "kbass", "s"]),
    (11, &[0, 1], ["n", "ka", "nnbw"]),
    (12, &[0], ["n", "", ""]),
    (13, &[0, 1], ["n", "", "g"]),
    (14, &[0, 1, 2], ["r", "", ""]),
];

/// A number that is likely to mean something: a request's id, a size, or anything.
fn number(input: &mut Input) -> u64 {
    match input.byte() {
        id @ ..128 => (1 + u64::from(id / 16)) << 32 | u64::from(id % 16),
        128..192 => input.size() as u64,
        192..224 => u64::from(input.byte()),
        _ => input.word(),
    }
}

/// A prefix or a body, made of numbers, single bytes and places in the regions.
fn fields(input: &mut Input, regions: &[Region]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..input.byte() % 8 {
        let choice = input.byte();
        let region = &regions[usize::from(choice / 4) % regions.len()];
        match choice % 4 {
            1 => bytes.push(input.byte()),
            other => bytes.extend(spell(["n", "", "k", "a"][other as usize], input, &[], region)),
        }
    }
    bytes
}

/// A field for each letter: a request that the worker has `named`, a number, a size, a small byte, an atomic's
/// width, a region's pass or whole grant, an address in that region, or filler.
fn spell(letters: &str, input: &mut Input, named: &[u64], region: &Region) -> Vec<u8> {
    let field = |letter| match letter {
        'r' => {
            named.iter().nth_back(input.choose(&[0, 0, 1, 2])).unwrap_or(&0).to_le_bytes().into()
        }
        'n' => number(input).to_le_bytes().into(),
        's' => input.size().to_le_bytes().into(),
        'b' => vec![input.choose(&[0, 0, 0, 0, 0, 1, 1, 2])],
        'w' => vec![input.choose(&[4, 8])],
        'k' => region.key().to_bytes()[ucp::RemoteKey::PREFIX..][..16].to_vec(),
        'g' => region.key().to_bytes()[ucp::RemoteKey::PREFIX..].to_vec(),
        'a' => region.address(region.first_word() + input.size()).to_le_bytes().into(),
        _ => FILLER[..input.size()].to_vec(),
    };
    letters.chars().map(field).collect::<Vec<Vec<u8>>>().concat()
}

fn send_shaped(input: &mut Input, far: &mut dyn Channel, named: &[u64], regions: &[Region; 2]) {
    let ((kind, details, letters), region) = (input.choose(&SHAPES), input.choose(&[0, 1, 1]));
    let [word, prefix, body] = letters.map(|it| spell(it, input, named, &regions[region]));
    let code =
        u32::from(kind) | u32::from(input.choose(details)) << 8 | (prefix.len() as u32) << 16;
    let header = Header { code, word: Input(&word).word() };
    let (copied, filler) = if letters[2] == "f" { (&[][..], body.len()) } else { (&body[..], 0) };
    // SAFETY: the payload is static.
    let _ = unsafe { far.send(header, &[&prefix, copied].concat(), FILLER[..filler].into()) };
}

/// The request that a frame wants an answer for: an offer, an await and a pull start their body with it.
fn request_in(Frame { header, payload, .. }: Frame) -> Option<u64> {
    match header.code as u8 {
        // SAFETY: the frame has just been received.
        2..=4 => unsafe { payload.skip(header.code as usize >> 16).split() }.map(|(id, _)| id),
        10..=13 => Some(header.word),
        _ => None,
    }
}

fn send_frame(input: &mut Input, far: &mut dyn Channel, regions: &[Region]) {
    let (kind, detail, word) = (input.byte() % 32, input.byte(), number(input));
    let (prefix, body) = (fields(input, regions), fields(input, regions));
    let claimed = input.choose(&[prefix.len(), prefix.len(), prefix.len(), 0, 24, 65_535]) as u32;
    let header = Header { code: u32::from(kind) | u32::from(detail) << 8 | claimed << 16, word };
    let filler = Span::from(&FILLER[..input.size()]);
    // SAFETY: the payload is static.
    let _ = unsafe { far.send(header, &[prefix, body].concat(), filler) };
}

/// Starts an operation, and says whether it fills a buffer.
fn start(input: &mut Input, near: &Endpoint, region: &Region) -> (Operation, bool) {
    let (len, key, place) = (input.size(), region.key(), region.address(region.first_word()));
    let buffer = room(&near.worker, input.choose(&Layout::ALL), len);
    let from = |peer| Match { tag: 0, mask: 0, peer };
    let signal = (&key, place, atomic(AtomicOp::Add));
    match input.byte() % 12 {
        0 => (near.send(1, buffer), false),
        1 => (near.send_synchronous(1, buffer), false),
        2 => (near.receive(from(None), buffer), true),
        3 => (near.receive(from(Some(near.peer)), buffer), true),
        4 => (near.send_active(0, ActiveFlags::empty(), b"header", buffer), false),
        5 => (near.write_stream(buffer), false),
        6 => (near.read_stream(buffer, input.size(), input.choose(&[1, 4])), true),
        7 => (near.put(&key, Remote::At(place), buffer), false),
        8 => (near.get(&key, Remote::At(place), buffer), true),
        9 => (near.atomic(&key, place, signal.2, Some(buffer)), true),
        10 => (near.put_with_signal((&key, Remote::At(place), buffer), signal), false),
        _ => (near.flush(), false),
    }
}

/// Whatever comes, no byte outside a buffer changes, and each operation ends once the peer is gone.
pub fn frames(bytes: &[u8]) {
    let (mut input, worker) = (Input(bytes), worker());
    let options = Options { pieces: true, hold: input.byte() % 2 == 1, ..Options::CALM };
    let (wire, [near, mut far]) = Wire::new(input.byte().into(), options);
    // SAFETY: a wire's ends keep the contract.
    let peer = unsafe { worker.enter().attach(1, near, wire.attributes()) }.unwrap();
    let near = Endpoint { worker: worker.clone(), peer };
    let regions = [Rights::READ, Rights::all()]
        .map(|rights| Region::register(worker.context(), MemoryKind::Host, &[1; REGION], rights));
    let calls = Arc::new(Mutex::new(Vec::new()));
    for id in 0..2 {
        let calls = calls.clone();
        let keep = move |call: ActiveMessage| calls.lock().unwrap().push(call.payload);
        near.enter().set_handler(id, Some(Arc::new(keep)), id == 1);
    }
    let (mut operations, mut named) = (Vec::<(Operation, bool)>::new(), Vec::new());
    while !input.0.is_empty() {
        match input.byte() % 24 {
            0 | 1 | 8..=12 => operations.push(start(&mut input, &near, &regions[1])),
            2 => {
                let chosen = operations.get(usize::from(input.byte() % 16));
                chosen.into_iter().for_each(|(operation, _)| near.cancel(operation));
            }
            3 => {
                if let Some(Payload::Offered(message)) = calls.lock().unwrap().pop() {
                    let buffer = room(&worker, Layout::Contiguous, input.size());
                    operations.push((near.receive_message(None, message, buffer), true));
                }
            }
            4 => _ = near.enter().take_from_stream(peer),
            6 => send_frame(&mut input, &mut *far, &regions),
            _ => send_shaped(&mut input, &mut *far, &named, &regions),
        }
        far.flush();
        near.progress();
        while let Ok(Some(frame)) = far.receive() {
            named.extend(request_in(frame));
        }
    }
    drop(far);
    while near.enter().failure(peer).is_none() {
        near.progress();
    }
    operations.iter().for_each(|(operation, _)| near.cancel(operation));
    while near.progress() {}
    for (operation, fills) in operations {
        assert!(operation.is_over(), "an operation outlived its peer");
        _ = (operation.outcome(), fills.then(|| operation.bytes()));
    }
    assert_eq!(regions[0].read(), [1; REGION], "read-only memory was written");
    assert_eq!(regions[1].read().len(), REGION);
}
