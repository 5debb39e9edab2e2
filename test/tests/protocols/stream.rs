//! Byte streams, and connections made through a listener.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use ucp::raw::{ConnectionRequest, MAX_PRIVATE_DATA};
use ucp::{ErrorKind, MemoryKind, Worker};
use ucr_test::{Endpoint, Layout, Random, assert_same};

use crate::pair::{ANY, FEW_SIZES, LONG, Pair, eventually, pattern};
use crate::setup::Setup;

crate::cases! {
    whole_writes_meet_whole_reads: Protocols, Memory;
    reads_ignore_where_writes_end: Protocols, Memory;
    a_long_write_is_read_in_parts: Protocols, Memory;
    an_unpacker_gets_whole_elements_across_parts: Protocols;
    a_write_that_was_read_in_part_ends_with_the_reader: Others, Addressed;
    a_read_takes_whole_units:;
    bytes_can_be_taken_as_they_come: Protocols;
    a_cancelled_read_keeps_what_it_has:;
    a_client_is_admitted_by_its_private_data: Others, Addressed, Memory;
    a_rejected_client_is_told: Others, Addressed;
    what_a_client_wrote_outlasts_its_close: Others, Addressed;
}

fn whole_writes_meet_whole_reads(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    for (seed, size) in (0..).zip(pair.sizes()) {
        let read = || far.read_stream(far.room(size), size, 1);
        let early = (seed % 2 == 0).then(read);
        let write = near.write_stream(near.message(seed, size));
        pair.round_trip();
        pair.expect(&early.unwrap_or_else(read), seed, size);
        pair.succeed(&write);
    }
}

fn reads_ignore_where_writes_end(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let mut random = Random::new(1);
    let mut piece = || {
        let most = [3, 100, 10_000, 200_000][random.up_to(3)];
        (random.up_to(most), Layout::ALL[random.up_to(3)])
    };
    let (mut written, mut writes) = (Vec::new(), Vec::new());
    for (seed, (len, layout)) in (0..40).map(|seed| (seed, piece())) {
        written.extend(pattern(seed, len));
        writes.push(near.write_stream(near.holding(layout, &pattern(seed, len))));
    }
    let mut read = Vec::new();
    while read.len() < written.len() {
        let ((len, layout), is_exact) = (piece(), read.len() % 2 == 0);
        let least = if is_exact { len.min(written.len() - read.len()) } else { 0 };
        let receive = far.read_stream(far.room_as(layout, len), least, 1);
        pair.succeed(&receive);
        assert!(receive.outcome().len >= least.max(1).min(len));
        read.extend(receive.received());
    }
    assert_same(&read, &written, "the stream");
    writes.iter().for_each(|write| pair.succeed(write));
}

/// Parts go into long reads and onto the heap, and end within the words of a packer that makes only whole ones.
fn a_long_write_is_read_in_parts(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let written = pattern(1, 1 << 20);
    for layout in [Layout::Contiguous, Layout::List, Layout::Words] {
        let (write, mut read) = (near.write_stream(near.holding(layout, &written)), Vec::new());
        for len in [70_001, 5, 100_000, 300_003, LONG].into_iter().cycle() {
            let receive = far.read_stream(far.room(len), 1, 1);
            pair.succeed(&receive);
            read.extend(receive.received());
            if read.len() == written.len() {
                break;
            }
        }
        assert_same(&read, &written, format_args!("the stream from {layout:?} data"));
        pair.succeed(&write);
    }
}

/// The first read leaves every later part to end inside a word.
fn an_unpacker_gets_whole_elements_across_parts(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let written = pattern(1, 3 + 1_000_000);
    let write = near.write_stream(near.holding(Layout::Contiguous, &written));
    pair.succeed(&far.read_stream(far.room(3), 3, 1));
    for part in written[3..].chunks(100_000) {
        let read = far.read_stream(far.room_as(Layout::Words, part.len()), part.len(), 1);
        pair.succeed(&read);
        assert_same(&read.received(), part, "a read");
    }
    pair.succeed(&write);
}

/// The reader's endpoint goes between two parts, and while one is on its way.
fn a_write_that_was_read_in_part_ends_with_the_reader(setup: &Setup) {
    for is_between in [true, false] {
        let pair @ Pair { near, far, .. } = &Pair::new(setup);
        let write = near.write_stream(near.message(1, 2 * LONG));
        pair.until("the stream is readable", || far.enter().is_readable(far.peer).then_some(()));
        let entered = far.enter();
        assert_eq!(entered.take_from_stream(far.peer), Ok(None));
        if is_between {
            pair.succeed(&far.read_stream(far.room(5), 5, 1));
        }
        entered.release(far.peer, false);
        drop(entered);
        pair.succeed(&write);
    }
}

fn a_read_takes_whole_units(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let (bytes, mut read) = (pattern(1, 48), Vec::new());
    // Each batch of writes ends within a unit, but for the last.
    for (writes, units) in
        [(&[0..12, 12..13][..], 1), (&[13..14, 14..27, 27..29], 3), (&[29..47, 47..48], 6)]
    {
        for range in writes {
            pair.succeed(
                &near.write_stream(near.holding(Layout::Contiguous, &bytes[range.clone()])),
            );
        }
        pair.round_trip();
        let receive = far.read_stream(far.room(64), 1, 8);
        pair.succeed(&receive);
        read.extend(receive.received());
        assert_eq!(read, bytes[..units * 8]);
    }
    for range in [0..9, 9..11] {
        pair.succeed(&near.write_stream(near.holding(Layout::Contiguous, &bytes[range])));
    }
    pair.round_trip();
    let receive = far.read_stream(far.room(64), 1, 8);
    pair.succeed(&receive);
    assert_eq!(receive.received(), bytes[..8]);
}

fn bytes_can_be_taken_as_they_come(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let writes = FEW_SIZES.map(|size| near.write_stream(near.message(1, size)));
    let written = FEW_SIZES.map(|size| pattern(1, size)).concat();
    pair.until("the stream is readable", || far.enter().is_readable(far.peer).then_some(()));
    let first = far.read_stream(far.room(5), 5, 1);
    pair.succeed(&first);
    let mut read = first.received();
    while read.len() < written.len() {
        read.extend(pair.until("bytes come", || far.enter().take_from_stream(far.peer).unwrap()));
    }
    assert_same(&read, &written, "the stream");
    assert!(!far.enter().is_readable(far.peer));
    writes.iter().for_each(|write| pair.succeed(write));
}

fn a_cancelled_read_keeps_what_it_has(setup: &Setup) {
    let pair @ Pair { near, far, .. } = &Pair::new(setup);
    let [empty, partial, last] = [(); 3].map(|()| far.read_stream(far.room(100), 100, 1));
    far.cancel(&empty);
    assert_eq!(empty.failure(), Some(ErrorKind::Cancelled));
    pair.succeed(&near.write_stream(near.message(1, 30)));
    pair.round_trip();
    far.cancel(&partial);
    pair.expect(&partial, 1, 30);
    pair.succeed(&near.write_stream(near.message(2, 100)));
    pair.expect(&last, 2, 100);
}

struct Server {
    worker: Worker,
    address: SocketAddr,
    requests: Receiver<ConnectionRequest>,
}

impl Server {
    fn new(setup: &Setup) -> Self {
        let (worker, (sender, requests)) = (setup.worker(&[]), channel());
        let handler = Arc::new(move |request| sender.send(request).unwrap());
        let (_, address) = worker.enter().listen((Ipv4Addr::LOCALHOST, 0).into(), handler).unwrap();
        Self { worker, address, requests }
    }

    /// A new client, and its request as the server gets it.
    fn knock(&self, setup: &Setup, private_data: &[u8]) -> (Endpoint, ConnectionRequest) {
        let worker = setup.worker(&[]);
        let peer = worker.enter().connect(self.address, private_data).unwrap();
        let request = eventually("the client knocks", || {
            worker.progress();
            self.worker.progress();
            self.requests.try_recv().ok()
        });
        (Endpoint { worker, peer }, request)
    }

    fn admit(&self, setup: &Setup, (client, request): (Endpoint, ConnectionRequest)) -> Pair {
        let peer = self.worker.enter().accept(request).unwrap();
        Pair::of(setup, [client, Endpoint { worker: self.worker.clone(), peer }])
    }
}

fn a_client_is_admitted_by_its_private_data(setup: &Setup) {
    let server = Server::new(setup);
    for len in [0, MAX_PRIVATE_DATA] {
        let knock = server.knock(setup, &pattern(1, len));
        assert_eq!(knock.1.private_data(), pattern(1, len));
        assert!(knock.1.client_address().ip().is_loopback());
        let pair @ Pair { near, far, .. } = &server.admit(setup, knock);
        for (from, to) in [(far, near), (near, far)] {
            for size in FEW_SIZES {
                let sends =
                    [from.send(1, from.message(1, size)), from.write_stream(from.message(2, size))];
                pair.expect(&to.receive(ANY, to.room(size)), 1, size);
                pair.expect(&to.read_stream(to.room(size), size, 1), 2, size);
                sends.iter().for_each(|send| pair.succeed(send));
            }
        }
        let path = near.enter().path(near.peer, 8, MemoryKind::Host, MemoryKind::Host).unwrap();
        assert_eq!(path.transport, setup.transport.names().2);
    }
    let refusal = server.worker.enter().connect(server.address, &[0; MAX_PRIVATE_DATA + 1]);
    assert_eq!(refusal.unwrap_err().kind(), ErrorKind::InvalidInput);
}

fn a_rejected_client_is_told(setup: &Setup) {
    let server = Server::new(setup);
    let (client, request) = server.knock(setup, b"stranger");
    let pair @ Pair { near, .. } = &Pair::of(setup, [client.clone(), client]);
    let waiting = [near.send(1, near.message(1, 8)), near.read_stream(near.room(8), 1, 1)];
    drop(request);
    assert_eq!(waiting.map(|operation| pair.end(&operation)), [Some(ErrorKind::Rejected); 2]);
}

fn what_a_client_wrote_outlasts_its_close(setup: &Setup) {
    let server = Server::new(setup);
    let pair @ Pair { near, far, .. } = &server.admit(setup, server.knock(setup, &[]));
    let writes =
        [near.write_stream(near.message(1, LONG)), near.write_stream(near.message(2, 900))];
    let close = near.close();
    pair.expect(&far.read_stream(far.room(LONG), LONG, 1), 1, LONG);
    writes.iter().chain([&close]).for_each(|operation| pair.succeed(operation));
    pair.expect(&far.read_stream(far.room(2000), 2000, 1), 2, 900);
    assert_eq!(pair.end(&far.read_stream(far.room(1), 1, 1)), Some(ErrorKind::Closed));
}
