//! Both ends of a ring in one thread, with memory that the test may scribble on.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ucs::os::Mapping;
use ucs::{ErrorKind, Span};
use uct::{Frame, Header};

use super::{BODY, BULK_BYTES, IN_BULK, INLINE, MAX_FRAME, NARROW_BYTES, Polled, SIZE, SLOTS};
use super::{Memory, Reader, SHORT, SPARE_SLOTS, Share, Slot, Wake, Writer, stamp};

impl Wake for () {
    fn wake(&self) {}

    fn at_each_step(&self) -> bool {
        false
    }
}

fn ring() -> (Mapping, Writer, Reader) {
    ring_with(Share::default())
}

fn ring_with(share: Share) -> (Mapping, Writer, Reader) {
    let mapping = Mapping::private(SIZE).unwrap();
    // SAFETY: the pages are zeroed, and each test keeps the mapping.
    let memory = unsafe { Memory::new(mapping.span()) };
    (mapping, Writer::new(memory, share), Reader::new(memory))
}

fn send(writer: &mut Writer, word: u64, bytes: &[u8]) -> bool {
    let (header, (prefix, payload)) = (Header { code: 7, word }, bytes.split_at(bytes.len() / 3));
    // SAFETY: the payload is a slice, and the room is as long as the bytes.
    unsafe {
        if !writer.send_short::<INLINE>(header, prefix, payload.into(), &()) {
            let Some(room) = writer.reserve(bytes.len()).unwrap() else { return false };
            Span::from(bytes).copy_to(room);
            writer.commit(header, bytes.len(), 0, &());
        }
    }
    true
}

fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![8 => 0..=INLINE + 20, 1 => 0..=MAX_FRAME, 1 => Just(MAX_FRAME)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn frames_keep_their_order_and_stay_whole_while_on_loan(
        bursts in prop::collection::vec((lengths(), 0..200, 0..200), 40),
        has_share: bool,
    ) {
        let share = if has_share { Share::default() } else { Share::of_nothing() };
        let (_mapping, mut writer, mut reader) = ring_with(share);
        let source: Vec<u8> = (0..MAX_FRAME + 251).map(|index| (index % 251) as u8).collect();
        let bytes = |word: u64, len: usize| &source[word as usize % 251..][..len];
        let (mut waiting, mut loan, mut word) = (VecDeque::new(), None, 0);
        for (len, sends, receives) in bursts {
            for _ in 0..sends {
                if !send(&mut writer, word, bytes(word, len)) {
                    prop_assert!(!waiting.is_empty(), "no room in a ring that was read to its end");
                    break;
                }
                waiting.push_back((word, len));
                word += 1;
            }
            writer.flush(&(), || word % 2 == 0);
            for _ in 0..receives {
                if let Some((payload, expected)) = loan {
                    // SAFETY: the frame is still on loan.
                    let found = unsafe { Span::to_vec(payload) };
                    prop_assert!(found == expected);
                }
                let frame = match reader.poll() {
                    Polled::Nothing => None,
                    Polled::Frame(frame) => Some(frame),
                    Polled::Unusual => reader.receive(&()).unwrap(),
                };
                let found = frame.map(|frame| (frame.header.word, frame.payload.len));
                prop_assert_eq!(found, waiting.pop_front());
                loan = frame.map(|frame| (frame.payload, bytes(frame.header.word, frame.payload.len)));
            }
        }
    }

    #[test]
    fn no_mark_leads_the_reader_outside_the_ring(
        contents in prop_oneof![0..2 * IN_BULK, IN_BULK..IN_BULK + 2 * MAX_FRAME as u32],
        start: u32,
    ) {
        let (mapping, _, mut reader) = ring();
        // SAFETY: the mapping is a ring, and a slot's body is aligned.
        unsafe {
            let memory = Memory::new(mapping.span());
            memory.body(0).cast::<u32>().write(start);
            memory.slot(0).mark.as_ptr().write(stamp(0) | contents);
        }
        match reader.receive(&()) {
            Ok(None) => prop_assert_eq!(contents, super::END_OF_LAP),
            Ok(Some(Frame { payload, .. })) => {
                let end = payload.address.addr() - mapping.span().address.addr() + payload.len;
                prop_assert!(end <= SIZE && payload.len <= MAX_FRAME);
                prop_assert_eq!(payload.len as u32, contents & !IN_BULK);
            }
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Protocol),
        }
    }
}

#[test]
fn old_bytes_never_pass_for_a_frame() {
    [Share::default(), Share::of_nothing()].into_iter().for_each(send_false_marks);
}

fn send_false_marks(share: Share) {
    let (_mapping, mut writer, mut reader) = ring_with(share);
    for round in 0..40 * SLOTS {
        // Where each later slot begins, the payload holds the mark that it will want in the next lap.
        let mut bytes = [0; INLINE];
        for (later, part) in (1..).zip(bytes[BODY..].chunks_mut(size_of::<Slot>())) {
            part[..4].copy_from_slice(&stamp(writer.sent() + SLOTS + later).to_ne_bytes());
        }
        let len = [INLINE, 0, 40, 8, 70, SHORT, 200][(round * round / 5) as usize % 7];
        assert!(send(&mut writer, round.into(), &bytes[..len]));
        let frames = std::iter::from_fn(|| reader.receive(&()).unwrap());
        assert!(frames.map(|it| (it.header.word, it.payload.len)).eq([(round.into(), len)]));
    }
}

#[test]
fn medium_payloads_follow_their_marks_until_slots_are_scarce() {
    let (_mapping, mut writer, mut reader) = ring();
    // The first lap takes it beyond its first page.
    for _ in 0..2 * SLOTS {
        assert!(send(&mut writer, 0, &[]) && reader.receive(&()).unwrap().is_some());
    }
    for word in 0..u64::from(SLOTS) {
        assert!(send(&mut writer, word, &[1; INLINE]));
        assert_eq!(reader.receive(&()).unwrap().unwrap().header.word, word);
    }
    assert_eq!(writer.sent_in_bulk(), 0, "a ring that is being read ran short of slots");
    let unread = (0..).take_while(|&word| send(&mut writer, word, &[2; INLINE])).count();
    assert!(unread >= SPARE_SLOTS as usize, "only {unread} frames wait for a reader that is away");
    let frames = std::iter::from_fn(|| reader.receive(&()).unwrap());
    // SAFETY: each frame is read while it is on loan.
    let found = frames.map(|it| (it.header.word, unsafe { it.payload.to_vec() }));
    assert!(found.eq((0..unread as u64).map(|word| (word, vec![2; INLINE]))));
}

#[test]
fn a_frame_on_loan_leaves_room_for_any_other() {
    let (_mapping, mut writer, mut reader) = ring();
    let lengths = [64, 64, 64, 64, 64, 200, 3, 256, 256, 100, 1].into_iter().cycle();
    for kibibytes in lengths.take(500) {
        assert!(writer.reserve(kibibytes << 10).unwrap().is_some(), "no room for {kibibytes} KiB");
        writer.commit(Header::default(), kibibytes << 10, 0, &());
        writer.flush(&(), || true);
        assert!(reader.receive(&()).unwrap().is_some());
    }
}

#[test]
fn a_frame_whose_writer_pauses_arrives_as_far_as_it_goes() {
    let (_mapping, mut writer, mut reader) = ring();
    let sent = Vec::from_iter((0..3 * 4096).map(|at| at as u8));
    // SAFETY: the room is as long as the frame, and each piece is read while it is on loan.
    unsafe {
        Span::from(&sent[..]).copy_to(writer.reserve(sent.len()).unwrap().unwrap());
        [8192, 4096].into_iter().for_each(|more| writer.commit(Header::default(), 4096, more, &()));
        let mut next = || reader.receive(&()).unwrap().map(|piece| piece.payload.to_vec());
        let first = [next().unwrap(), next().unwrap()].concat();
        assert_eq!(next(), None);
        writer.commit(Header::default(), 4096, 0, &());
        assert_eq!([first, next().unwrap()].concat(), sent);
    }
}

#[test]
fn pieces_that_do_not_add_up_are_an_error() {
    let first = (8192, 4096);
    let cases: [&[_]; 3] = [&[(first.0, MAX_FRAME)], &[first, (8192, 0)], &[first, (1024, 0)]];
    for pieces in cases {
        let (_mapping, mut writer, mut reader) = ring();
        writer.reserve(MAX_FRAME).unwrap();
        pieces.iter().for_each(|&(len, more)| writer.commit(Header::default(), len, more, &()));
        for &(len, more) in &pieces[..pieces.len() - 1] {
            let frame = reader.receive(&()).unwrap().unwrap();
            assert_eq!((frame.payload.len, frame.more), (len, more));
        }
        assert!(matches!(reader.poll(), Polled::Unusual));
        assert_eq!(reader.receive(&()).unwrap_err().kind(), ErrorKind::Protocol);
    }
}

#[test]
fn a_reader_that_claims_more_than_was_sent_is_an_error() {
    for freed in [u64::from(SLOTS) + 1, 64 << 32] {
        let (mapping, mut writer, _) = ring();
        while send(&mut writer, 0, &[]) {}
        // SAFETY: the position is the ring's first field.
        unsafe { mapping.span().address.cast::<u64>().write(freed) };
        assert_eq!(writer.reserve(0).unwrap_err().kind(), ErrorKind::Protocol);
    }
}

#[test]
fn a_full_ring_stays_full_as_the_byte_position_wraps() {
    let (_mapping, mut writer, mut reader) = ring();
    let len = MAX_FRAME - 100;
    let mut most = 0;
    for _ in 0..u32::MAX / BULK_BYTES + 100 {
        let mut sent = Vec::new();
        while let Some(room) = writer.reserve(len).unwrap() {
            writer.commit(Header::default(), len, 0, &());
            assert!(!sent.contains(&room));
            sent.push(room);
        }
        assert!(sent.len() >= NARROW_BYTES as usize / MAX_FRAME - 1);
        most = most.max(sent.len());
        let received = std::iter::from_fn(|| reader.receive(&()).unwrap());
        assert!(received.map(|frame| frame.payload).eq(sent));
    }
    assert!(most >= BULK_BYTES as usize / MAX_FRAME - 1, "the ring never widened");
}
