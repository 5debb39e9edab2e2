//! Active messages: order, the ways their data comes, and replies.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use ucp::ErrorKind;
use ucp::raw::{ActiveFlags, ActiveMessage, MAX_HEADER, Payload};
use ucr_test::{Buffer, Endpoint, Layout, assert_same};

use crate::pair::{FEW_SIZES, LONG, Pair, Side, exactly, pattern};
use crate::setup::Setup;

crate::cases! {
    header_and_data_arrive_in_order: Protocols, Memory;
    a_handler_can_take_every_message_whole: Protocols, Memory;
    a_sender_can_have_its_message_taken_whole: Protocols;
    offered_data_waits_until_it_is_asked_for: Protocols, Memory;
    kept_data_holds_no_credit:;
    a_short_message_that_finds_no_credit_still_comes_with_its_data:;
    a_handler_replies_to_a_sender_that_it_never_met: Others, Addressed;
    a_message_without_a_handler_is_dropped:;
    an_overlong_header_is_refused:;
}

const PLAIN: ActiveFlags = ActiveFlags::empty();

/// The messages with these ids, in the order in which their handlers ran.
fn inbox(side: &Side, ids: &[u16], whole: bool) -> Receiver<(u16, ActiveMessage)> {
    let (sender, inbox) = channel();
    for &id in ids {
        let sender = sender.clone();
        let handler = Arc::new(move |message| sender.send((id, message)).unwrap());
        side.enter().set_handler(id, Some(handler), whole);
    }
    inbox
}

fn next(pair: &Pair, inbox: &Receiver<(u16, ActiveMessage)>) -> (u16, ActiveMessage) {
    pair.until("a handler runs", || inbox.try_recv().ok())
}

fn data(pair @ Pair { far, .. }: &Pair, payload: Payload, layout: Layout) -> Vec<u8> {
    match payload {
        Payload::Here(bytes) => bytes,
        Payload::Offered(message) => {
            let room = far.room_as(layout, message.len());
            let receive = far.receive_message(None, message, room);
            pair.succeed(&receive);
            receive.received()
        }
    }
}

/// Sends every size at once, and checks what comes out.
fn burst(pair @ Pair { near, far, .. }: &Pair, flags: ActiveFlags, whole: bool) {
    let (ids, header_sizes) = ([0, u16::MAX], [0, 8, MAX_HEADER]);
    let inbox = inbox(far, &ids, whole);
    let sizes: Vec<_> = pair.sizes().into_iter().flat_map(|size| [size, 16]).collect();
    let layout = |index: usize| Layout::ALL[(index / 2 % 7).saturating_sub(3)];
    let header = |index: usize| pattern(!(index as u64), header_sizes[index % 3]);
    let send = |(index, &size)| {
        let buffer = near.holding(layout(index), &pattern(index as u64, size));
        near.send_active(ids[index % 2], flags, &header(index), buffer)
    };
    let sends: Vec<_> = sizes.iter().enumerate().map(send).collect();
    for (index, &size) in sizes.iter().enumerate() {
        let (id, message) = next(pair, &inbox);
        assert_eq!((id, message.flags, message.peer), (ids[index % 2], flags, far.peer));
        assert_same(&message.header, &header(index), "a header");
        let is_here = matches!(message.payload, Payload::Here(_));
        assert!(is_here || !(whole || flags.contains(ActiveFlags::WHOLE)));
        let data = data(pair, message.payload, layout(index + 4));
        assert_same(&data, &pattern(index as u64, size), format_args!("message {index}"));
    }
    sends.iter().for_each(|send| pair.succeed(send));
}

fn header_and_data_arrive_in_order(setup: &Setup) {
    burst(&Pair::new(setup), PLAIN, false);
}

fn a_handler_can_take_every_message_whole(setup: &Setup) {
    burst(&Pair::new(setup), ActiveFlags::REPLY, true);
}

fn a_sender_can_have_its_message_taken_whole(setup: &Setup) {
    burst(&Pair::new(setup), ActiveFlags::WHOLE, false);
}

fn offered_data_waits_until_it_is_asked_for(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let inbox = inbox(far, &[1], false);
    for size in FEW_SIZES {
        let send =
            |seed| near.send_active(1, ActiveFlags::RENDEZVOUS, &[], near.message(seed, size));
        let sends = [1, 2, 3].map(send);
        let [first, second, third] = [(); 3].map(|()| match next(pair, &inbox).1.payload {
            Payload::Offered(message) => message,
            Payload::Here(_) => panic!("the data came unasked"),
        });
        pair.round_trip();
        assert!(sends.iter().all(|send| !send.is_over()));
        pair.expect(&far.receive_message(None, third, far.room(size)), 3, size);
        far.enter().discard(second);
        pair.expect(&far.receive_message(None, first, far.room(size + 9)), 1, size);
        sends.iter().for_each(|send| pair.succeed(send));
    }
}

fn kept_data_holds_no_credit(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::with(setup, &[("UCR_UNEXPECTED_MEMORY", "0")]);
    let inbox = inbox(far, &[1], false);
    let exchange = |seed| {
        pair.succeed(&near.send_active(1, PLAIN, &[], near.message(seed, 4000)));
        next(pair, &inbox).1.payload
    };
    let kept: Vec<_> = (0..100).map(exchange).collect();
    for (seed, payload) in (0..).zip(kept) {
        let Payload::Here(bytes) = payload else { panic!("message {seed} found no credit") };
        assert_same(&bytes, &pattern(seed, 4000), "kept data");
    }
}

fn a_short_message_that_finds_no_credit_still_comes_with_its_data(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::with(setup, &[("UCR_UNEXPECTED_MEMORY", "0")]);
    let inbox = inbox(far, &[1], false);
    // Tagged messages that nobody receives take all the credit.
    let tagged = Vec::from_iter((0..20).map(|tag| near.send(tag, near.message(tag, 4000))));
    let send = |seed| near.send_active(1, PLAIN, &[], near.message(seed, 4000));
    let sends = Vec::from_iter((0..600).map(send));
    for seed in 0..600 {
        let ActiveMessage { payload, flags, .. } = next(pair, &inbox).1;
        let Payload::Here(bytes) = payload else { panic!("message {seed} came as an offer") };
        assert_same(&bytes, &pattern(seed, 4000), "its data");
        assert_eq!(flags - ActiveFlags::WHOLE, PLAIN);
    }
    (0..20).for_each(|tag| pair.expect(&far.receive(exactly(tag), far.room(4000)), tag, 4000));
    sends.iter().chain(&tagged).for_each(|send| pair.succeed(send));
}

fn a_handler_replies_to_a_sender_that_it_never_met(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    far.enter().release(far.peer, false);
    let (worker, kind) = (far.worker.clone(), far.kind);
    let echo = Arc::new(move |message: ActiveMessage| {
        let Payload::Here(bytes) = message.payload else { panic!("it was not taken whole") };
        let sender = Endpoint { worker: worker.clone(), peer: message.peer };
        let buffer = Buffer::new(worker.context(), kind, Layout::Contiguous, &bytes);
        sender.send_active(2, PLAIN, &message.header, buffer);
    });
    far.enter().set_handler(1, Some(echo), true);
    let replies = inbox(near, &[2], true);
    for size in FEW_SIZES {
        pair.succeed(&near.send_active(1, ActiveFlags::REPLY, b"echo", near.message(1, size)));
        let (_, reply) = next(pair, &replies);
        assert_eq!((reply.peer, &reply.header[..]), (near.peer, &b"echo"[..]));
        assert_same(&data(pair, reply.payload, Layout::Contiguous), &pattern(1, size), "the reply");
    }
    assert!(far.enter().set_handler(1, None, false).is_some());
}

fn a_message_without_a_handler_is_dropped(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let inbox = inbox(far, &[1], true);
    for size in [8, LONG] {
        pair.succeed(&near.send_active(2, PLAIN, b"lost", near.message(1, size)));
        pair.succeed(&near.send_active(1, PLAIN, b"next", near.message(1, size)));
        assert_eq!(next(pair, &inbox).1.header, b"next");
    }
}

fn an_overlong_header_is_refused(setup: &Setup) {
    let pair @ Pair { near, .. } = &Pair::new(setup);
    let send = near.send_active(1, PLAIN, &[0; MAX_HEADER + 1], near.room(8));
    assert_eq!(send.failure(), Some(ErrorKind::InvalidInput));
    pair.round_trip();
}
