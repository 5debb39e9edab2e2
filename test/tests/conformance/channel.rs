//! Sending and receiving on a channel whose ends stay alive.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ucr_test::Random;
use ucs::ErrorKind;
use uct::{Capabilities, Header, Sent, WHOLE_FRAME};

use crate::eventually;
use crate::link::{End, Link, Message, Way};
use crate::subject::Subject;

crate::cases! {
    an_empty_channel_has_room_for_any_frame: Channel;
    every_bit_of_a_header_travels: Channel;
    a_prefix_comes_before_the_payload: Channel;
    a_payload_can_be_written_in_place: Channel;
    room_that_is_given_up_sends_nothing: Channel;
    a_deferred_frame_arrives_before_the_next: Channel;
    a_full_channel_refuses_and_loses_nothing: Channel;
    payloads_that_are_reclaimed_still_arrive: Channel;
    a_frame_that_has_left_needs_no_further_call: Channel, TwoEnds;
    an_end_can_send_before_the_other_is_opened: Transport, Channel, TwoEnds;
    a_payload_stays_readable_through_other_calls: Channel;
    long_frames_arrive_whole_wherever_they_land: Channel;
    trimming_loses_nothing_and_comes_to_rest: Channel;
    random_traffic_in_both_directions_keeps_its_order: Channel;
    descriptors_are_taken_in_order_after_the_next_frame: Channel, Descriptors;
    descriptors_are_carried_only_where_promised: Channel;
}

/// Every small size, then those around each power of two, up to `most`.
fn sizes(most: usize) -> impl Iterator<Item = usize> {
    let edges = (8..31).flat_map(|bit| [-17, -16, -1, 0, 1].map(|by| ((1 << bit) + by) as usize));
    (0..200).chain(edges).filter(move |&len| len < most).chain([most])
}

fn an_empty_channel_has_room_for_any_frame(subject: &Subject) {
    let (mut link, most) = (Link::new(subject), subject.attributes.max_frame);
    for len in sizes(most) {
        link.pass(Message::new(len, len), Way::Prefix(0));
        if len % 16 == 0 {
            link.pass(Message::new(len + 1, most), Way::Prefix(0));
        }
    }
    link.expect_nothing();
}

fn every_bit_of_a_header_travels(subject: &Subject) {
    let mut link = Link::new(subject);
    for bits in (0..96).map(|bit| 1u128 << bit).chain([0, !0]) {
        let header = Header { code: (bits >> 64) as u32, word: bits as u64 };
        link.pass(Message { header, bytes: Vec::new() }, Way::Prefix(0));
    }
}

fn a_prefix_comes_before_the_payload(subject: &Subject) {
    let (mut link, most) = (Link::new(subject), subject.attributes.max_frame);
    for prefix in [1, 8, 13, 40, 1000, WHOLE_FRAME] {
        for payload in [0, 1, 24, 5000, most] {
            link.pass(Message::new(prefix, (prefix + payload).min(most)), Way::Prefix(prefix));
        }
    }
}

fn a_payload_can_be_written_in_place(subject: &Subject) {
    let (mut link, most) = (Link::new(subject), subject.attributes.fragment);
    for len in sizes(most) {
        link.pass(Message::new(len, len), Way::InPlace(0));
        link.pass(Message::new(len + 1, len), Way::InPlace(most - len));
    }
}

fn room_that_is_given_up_sends_nothing(subject: &Subject) {
    let mut link = Link::new(subject);
    // For long enough that a channel which starts small has grown.
    for len in [8, 300, subject.attributes.fragment].repeat(50) {
        let room = link.near().channel.reserve(len).expect("the channel is empty");
        // SAFETY: the room was just reserved.
        unsafe { room.address.write_bytes(0xff, room.len) };
        link.pass(Message::new(len, 5), Way::Prefix(0));
        link.expect_nothing();
    }
}

fn a_deferred_frame_arrives_before_the_next(subject: &Subject) {
    let (mut link, most) = (Link::new(subject), subject.attributes.fragment);
    for (len, way) in [(0, Way::Prefix(0)), (190, Way::InPlace(3)), (most, Way::InPlace(0))] {
        let mut expected = vec![Message::new(len + 1, 0), Message::new(len + 2, 0)];
        expected.retain(|message| link.near().channel.defer(message.header));
        expected.push(Message::new(len, len));
        assert_ne!(link.near().offer(&expected[expected.len() - 1], way), Sent::Full);
        link.expect(&expected);
    }
    link.expect_nothing();
}

fn a_full_channel_refuses_and_loses_nothing(subject: &Subject) {
    for len in [100, 5000, subject.attributes.max_frame] {
        let mut link = Link::new(subject);
        let sent = link.near().fill(len);
        link.expect(&sent);
        link.expect_nothing();
        link.pass(Message::new(0, subject.attributes.max_frame), Way::Prefix(0));
    }
}

fn payloads_that_are_reclaimed_still_arrive(subject: &Subject) {
    let mut link = Link::new(subject);
    let mut sent =
        Vec::from_iter((0..4).map(|number| Message::new(number, [3000, 10][number % 2])));
    for message in sent.iter().chain(&sent) {
        assert_ne!(link.near().offer(message, Way::Prefix(8)), Sent::Full);
    }
    link.near().reclaim();
    sent.extend_from_within(..);
    sent.extend(link.near().fill(5000));
    link.near().reclaim();
    link.expect(&sent);
}

fn a_frame_that_has_left_needs_no_further_call(subject: &Subject) {
    let (mut near, mut far) = Link::new(subject).split();
    let sent = near.fill(3000);
    for message in &sent[..sent.len() - near.held()] {
        assert_eq!(far.next(), *message);
    }
}

fn an_end_can_send_before_the_other_is_opened(subject: &Subject) {
    let mut controls = subject.controls();
    let mut open = || subject.open(controls.remove(0));
    let mut near = open();
    near.send(&Message::new(1, 100));
    assert_eq!(near.poll().unwrap(), None);
    assert_eq!(open().next(), Message::new(1, 100));
}

fn a_payload_stays_readable_through_other_calls(subject: &Subject) {
    for len in [8, 3000] {
        let (mut link, message) = (Link::new(subject), Message::new(77, len));
        link.near().send(&message);
        let frame = eventually("a frame arrives", || {
            link.far().take_news();
            link.far().channel.receive().unwrap()
        });
        for hours in 1..4 {
            let later = Instant::now() + Duration::from_secs(3600 * hours);
            link.near().channel.trim(later);
            link.far().channel.trim(later);
        }
        link.far().send(&Message::new(1, len));
        link.near().fill(len.max(100));
        link.far().channel.notified();
        // SAFETY: none of the calls since the frame came ends the loan.
        assert_eq!(unsafe { frame.payload.to_vec() }, message.bytes[..len - frame.more]);
    }
}

fn long_frames_arrive_whole_wherever_they_land(subject: &Subject) {
    let most = subject.attributes.max_frame;
    for landing in [0, 999, 70_001, usize::MAX] {
        let mut link = Link::new(subject);
        link.far().landing = landing;
        for len in [WHOLE_FRAME + 1, 100_003, most].map(|len| len.min(most)) {
            let sent = link.near().fill(len);
            link.expect(&sent);
            link.pass(Message::new(0, 10), Way::Prefix(0));
        }
    }
}

fn trimming_loses_nothing_and_comes_to_rest(subject: &Subject) {
    let (mut link, mut now) = (Link::new(subject), Instant::now());
    let mut trim = |end: &mut End| {
        let again = end.channel.trim(now)?;
        assert!(again > now, "trim asked to be called in the past");
        now = again;
        Some(())
    };
    for len in [100, subject.attributes.max_frame, 5000] {
        // Word of the room that the receiver has made may still be on its way.
        let sent =
            eventually("there is room", || Some(link.near().fill(len)).filter(|it| !it.is_empty()));
        for part in sent.chunks(sent.len().div_ceil(3)) {
            for _ in 0..3 {
                trim(link.near());
                trim(link.far());
            }
            for message in part {
                let arrived = eventually("a frame arrives", || {
                    // A trim may end the path of a frame in flight, and its sender must hear of that.
                    if subject.ends() > 1 {
                        assert_eq!(link.near().poll().unwrap(), None);
                    }
                    link.near().flush();
                    link.far().poll().unwrap()
                });
                assert_eq!(arrived, *message);
            }
        }
        link.expect_nothing();
        eventually("the sender rests", || trim(link.near()).is_none().then_some(()));
        eventually("the receiver rests", || trim(link.far()).is_none().then_some(()));
    }
}

fn random_traffic_in_both_directions_keeps_its_order(subject: &Subject) {
    let (mut link, mut random) = (Link::new(subject), Random::new(5));
    let (most, fragment) = (subject.attributes.max_frame, subject.attributes.fragment);
    let sides: [fn(&mut Link) -> &mut End; 2] = [Link::near, Link::far];
    // What each side has sent and the other has not received.
    let mut travelling = [VecDeque::new(), VecDeque::new()];
    let last = subject.ends() - 1;
    link.far().landing = usize::MAX;
    for step in 0..3000 {
        let side = random.up_to(last);
        let end = sides[side](&mut link);
        match random.up_to(7) {
            0..=2 => {
                for _ in 0..=random.up_to(8) {
                    let limit = if random.once_in(40) { most } else { 8 << random.up_to(11) };
                    let message = Message::new(random.word() as usize, random.up_to(limit));
                    let way = match fragment.checked_sub(message.bytes.len()) {
                        Some(spare) if step % 3 == 0 => Way::InPlace(random.up_to(spare.min(999))),
                        _ => Way::Prefix(random.up_to(64)),
                    };
                    if end.offer(&message, way) != Sent::Full {
                        travelling[side].push_back(message);
                    }
                }
                end.flush();
            }
            3 => {
                end.channel.arm(random.once_in(2));
                end.channel.disarm();
            }
            _ => {
                for _ in 0..random.up_to(12) {
                    if let Some(message) = end.poll().unwrap() {
                        assert_eq!(Some(message), travelling[last - side].pop_front());
                    }
                }
            }
        }
    }
    for side in 0..=last {
        for message in &travelling[side] {
            let arrived = eventually("a frame arrives", || {
                sides[side](&mut link).flush();
                sides[last - side](&mut link).poll().unwrap()
            });
            assert_eq!(arrived, *message);
        }
    }
}

fn descriptors_are_taken_in_order_after_the_next_frame(subject: &Subject) {
    let mut link = Link::new(subject);
    for number in 0..5 {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(&[number]).unwrap();
        link.near().channel.send_descriptor(reader.as_fd()).unwrap();
    }
    link.near().send(&Message::new(0, 0));
    eventually("a frame arrives", || link.far().receive().unwrap());
    for number in 0..5 {
        let (descriptor, mut bytes) = (link.far().channel.take_descriptor().unwrap(), Vec::new());
        std::fs::File::from(descriptor).read_to_end(&mut bytes).unwrap();
        assert_eq!(bytes, [number]);
    }
    assert!(link.far().channel.take_descriptor().is_err());
}

fn descriptors_are_carried_only_where_promised(subject: &Subject) {
    let mut link = Link::new(subject);
    let refusal = link.near().channel.send_descriptor(std::io::stderr().as_fd()).err();
    let expected = (!subject.has(Capabilities::DESCRIPTORS)).then_some(ErrorKind::Unsupported);
    assert_eq!(refusal.map(|error| error.kind()), expected);
    link.pass(Message::new(0, 0), Way::Prefix(0));
    assert_eq!(link.far().channel.take_descriptor().err().map(|error| error.kind()), expected);
}
