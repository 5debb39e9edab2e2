//! What is particular to this channel: its memory, and peers that leave early or misbehave.

use socket2::{Domain, SockAddr};
use ucs::ErrorKind;
use ucs::os::page_size;

use super::*;
use crate::ring::{BUDGET, FEW};

fn sockets() -> (Socket, Socket) {
    let listener = Socket::new(Domain::UNIX).unwrap();
    // An empty name asks the kernel for an unused one.
    listener.bind(&SockAddr::unix("").unwrap()).unwrap();
    listener.listen(1).unwrap();
    (Socket::dial(&listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

fn pair() -> (Rings, Rings) {
    pair_from(&Channels::default())
}

fn open(socket: Socket) -> Rings {
    Rings::new(socket, &Channels::default()).unwrap()
}

/// The first end is that of the worker with these `channels`.
fn pair_from(channels: &Channels) -> (Rings, Rings) {
    let (near, far) = sockets();
    (Rings::new(near, channels).unwrap(), open(far))
}

/// One worker's channels to `count` others.
fn peers(count: usize) -> Vec<(Rings, Rings)> {
    let channels = Channels::default();
    (0..count).map(|_| pair_from(&channels)).collect()
}

fn send(end: &mut Rings, bytes: &[u8]) -> Sent {
    // SAFETY: the payload is a slice, and no frame is ever held.
    unsafe { end.send(Header::default(), &[], bytes.into()) }
}

fn receive(end: &mut Rings) -> Result<Option<Vec<u8>>, ErrorKind> {
    let frame = end.receive().map_err(|error| error.kind())?;
    // SAFETY: the frame is on loan.
    Ok(frame.map(|frame| unsafe { frame.payload.to_vec() }))
}

fn resident_pages(end: &Rings) -> usize {
    let mapped = end.outgoing.span();
    let mut pages = vec![0; mapped.len.div_ceil(page_size())];
    // SAFETY: the vector has a byte for each page of the mapping.
    let status = unsafe { libc::mincore(mapped.address.cast(), mapped.len, pages.as_mut_ptr()) };
    assert_eq!(status, 0);
    pages.iter().filter(|&&page| page & 1 == 1).count()
}

fn resident_bytes(peers: &[(Rings, Rings)]) -> usize {
    peers.iter().map(|(near, _)| resident_pages(near)).sum::<usize>() * page_size()
}

/// The page faults of this thread.
fn faults() -> i64 {
    // SAFETY: zeros are a `rusage`, which the call fills.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_minflt
    }
}

/// Sends up to `most` frames of `len` bytes, has them received, and returns how many there were room for.
fn burst((near, far): &mut (Rings, Rings), len: usize, most: usize) -> usize {
    let frame = |number: usize| vec![number as u8; len];
    let sent = (0..most).take_while(|&number| send(near, &frame(number)) == Sent::Left).count();
    near.flush();
    for number in 0..sent {
        let mut bytes = receive(far).unwrap().unwrap();
        while bytes.len() < len {
            bytes.extend(receive(far).unwrap().unwrap());
        }
        assert!(bytes == frame(number));
    }
    sent
}

#[test]
fn an_all_to_all_holds_a_few_pages_for_each_peer_and_keeps_them() {
    for (len, bulk) in [(8, 0), (4096, 2 * 4096usize)] {
        let mut peers = peers(200);
        let mut rounds = |count| {
            let before = faults();
            (0..count)
                .for_each(|_| peers.iter_mut().for_each(|it| assert_eq!(burst(it, len, 1), 1)));
            faults() - before
        };
        rounds(600);
        assert!(rounds(600) < 50, "pages come and go");
        let each = page_size() + bulk.next_multiple_of(page_size());
        assert!(resident_bytes(&peers) <= peers.len() * each + FEW as usize * ring::BULK_OFFSET);
        // Many such mappings share a page table.
        let mapped = |end: &Rings| end.outgoing.span().len + end.incoming.span().len;
        assert!(peers.iter().all(|(near, far)| mapped(near).max(mapped(far)) <= 128 << 10));
    }
}

#[test]
fn floods_to_many_peers_share_the_budget_evenly_and_keep_their_pages() {
    let (mut peers, len) = (peers(64), 4096);
    // The first comer has the budget to itself.
    while resident_bytes(&peers[..1]) < 2 << 20 {
        burst(&mut peers[0], len, usize::MAX);
    }
    let mut round = || Vec::from_iter(peers.iter_mut().map(|it| burst(it, len, usize::MAX)));
    (0..10).for_each(|_| drop(round()));
    let (before, even) = (faults(), BUDGET as usize / 64 / len);
    let sent: Vec<_> = (0..100).map(|_| round()).collect();
    assert!(faults() - before < 200, "pages come and go");
    assert!(sent[99].iter().all(|count| (even / 2..2 * even).contains(count)), "{:?}", sent[99]);
    let own = peers.len() * (page_size() + 2 * len.max(page_size()));
    assert!(resident_bytes(&peers) <= BUDGET as usize + own);
}

#[test]
fn peers_that_never_read_hold_up_no_other_and_their_share_comes_back_when_they_go() {
    let mut peers = peers(3 * FEW as usize + 1);
    let mut last = peers.pop().unwrap();
    for (near, _) in &mut peers {
        for len in [4096, 8] {
            while send(near, &vec![0; len]) == Sent::Left {}
        }
    }
    for len in [8, 200, 4096, ring::MAX_FRAME, 8, 100_000].repeat(100) {
        assert_eq!(burst(&mut last, len, 1), 1);
    }
    let mut room = |len| (0..4).map(|_| burst(&mut last, len, usize::MAX)).min().unwrap();
    assert!(room(8) < 120);
    drop(peers);
    assert!(room(8) > 350 && room(4096) >= 60);
}

#[test]
fn a_busy_peer_among_many_quiet_ones_gets_a_whole_ring() {
    let mut peers = peers(100);
    peers.iter_mut().for_each(|it| _ = burst(it, 200, 1));
    (0..3000).for_each(|_| _ = burst(&mut peers[0], 4096, 1));
    assert!(resident_bytes(&peers[..1]) > 3 << 19);
}

#[test]
fn bulk_bytes_go_back_while_short_frames_go_on() {
    let (mut pair, mut now) = (pair(), Instant::now());
    burst(&mut pair, 4096, 60);
    for _ in 0..3 {
        burst(&mut pair, 8, 1);
        now = pair.0.trim(now).unwrap();
    }
    assert_eq!(resident_pages(&pair.0), 1);
}

/// The files whose mappings hold an end's two rings.
fn files(end: &Rings) -> [String; 2] {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    [&end.outgoing, &end.incoming].map(|pages| {
        let start = format!("{:x}-", pages.span().address.addr());
        let line = maps.lines().find(|line| line.trim_start_matches('0').starts_with(&start));
        line.unwrap().split_whitespace().nth(4).unwrap().to_owned()
    })
}

#[test]
fn a_connection_has_one_file_of_its_own_and_needs_no_ring_of_the_doorbell() {
    let mut peers = peers(2);
    let mut all =
        Vec::from_iter(peers.iter().flat_map(|(near, far)| [files(near), files(far)]).flatten());
    all.dedup();
    assert_eq!(all.len(), 2, "{all:?}");
    let (near, far) = &mut peers[0];
    near.disarm();
    assert_eq!(send(far, b"first"), Sent::Left);
    far.flush();
    assert_eq!(receive(near), Ok(Some(b"first".to_vec())));
    assert_eq!(ucs::os::sleep_on(&[near.doorbell.as_fd()], Some(Instant::now())), [false]);
}

#[test]
fn ends_that_open_at_the_same_moment_each_write_to_their_own_file() {
    // What each end passes is held up until both have opened.
    let ((near, near_relay), (far, far_relay)) = (sockets(), sockets());
    let mut ends = (open(near), open(far));
    assert_eq!(send(&mut ends.1, &[7; 100_000]), Sent::Left);
    assert_eq!(receive(&mut ends.0), Ok(None));
    for (from, to) in [(&near_relay, &far_relay), (&far_relay, &near_relay)] {
        let (mut byte, mut passed) = ([0], Vec::new());
        from.read(&mut byte, &mut passed).unwrap();
        to.write(&byte, passed[0].as_ref().map(AsFd::as_fd)).unwrap();
    }
    ends.0.notified();
    ends.1.notified();
    assert_eq!(receive(&mut ends.0).unwrap().unwrap()[0], 7);
    assert!(ends.0.replaced.is_none());
    assert_eq!(burst(&mut ends, 3000, 10), 10);
    let again = create_shared("again", mapping::FILE).unwrap();
    near_relay.write(&[Passed::Rings as u8], Some(again.as_fd())).unwrap();
    ends.0.notified();
    while receive(&mut ends.0).is_ok_and(|frame| frame.is_some()) {}
    assert_eq!(receive(&mut ends.0), Err(ErrorKind::Protocol));
}

#[test]
fn frames_outlive_a_sender_that_left_before_the_receiver_opened_its_end() {
    let (near, far) = sockets();
    let mut sender = open(far);
    // Unread input makes the close a reset.
    near.write(&[0], None).unwrap();
    assert_eq!(send(&mut sender, &[5; 3000]), Sent::Left);
    drop(sender);
    let mut receiver = open(near);
    assert_eq!(receive(&mut receiver), Ok(Some(vec![5; 3000])));
    assert_eq!(receive(&mut receiver), Err(ErrorKind::PeerLost));
    assert!((0..1000).all(|_| send(&mut receiver, &[0; 3000]) == Sent::Left));
}

#[test]
fn pages_are_given_back_only_once_they_have_been_read() {
    let (mut sender, mut receiver) = pair();
    let mut now = Instant::now();
    for round in 1..4 {
        let frame = vec![round; 1000];
        let sent = (0..).take_while(|_| send(&mut sender, &frame) == Sent::Left).count();
        for _ in 0..3 {
            now = sender.trim(now).expect("unread frames keep their pages");
        }
        assert!(resident_pages(&sender) > 1);
        assert!((0..sent).all(|_| receive(&mut receiver) == Ok(Some(frame.clone()))));
        assert!(receiver.arm(false));
        assert_eq!(sender.trim(now), None);
        assert_eq!(resident_pages(&sender), 1);
    }
}

#[test]
fn a_corrupt_frame_breaks_the_channel_at_both_ends() {
    let (mut sender, mut receiver) = pair();
    assert_eq!(send(&mut sender, b"sound"), Sent::Left);
    sender.writer.commit(Header::default(), 4000, 0, &sender.doorbell);
    assert_eq!(send(&mut sender, b"too late"), Sent::Left);
    assert_eq!(receive(&mut receiver), Ok(Some(b"sound".to_vec())));
    assert!((0..2).all(|_| receive(&mut receiver) == Err(ErrorKind::Protocol)));
    sender.notified();
    assert_eq!(receive(&mut sender), Err(ErrorKind::PeerLost));
}

#[test]
fn a_ring_that_is_too_small_is_refused() {
    let (near, far) = sockets();
    let small = create_shared("small", mapping::FILE * 3 / 4).unwrap();
    far.write(&[Passed::Rings as u8], Some(small.as_fd())).unwrap();
    let refusal = Rings::new(near, &Channels::default()).err();
    assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::Protocol));
}

#[test]
fn a_descriptor_waits_for_room_in_a_socket_that_is_full_of_rings() {
    let (mut sender, mut receiver) = pair();
    (0..5000).for_each(|_| sender.ring());
    sender.send_descriptor(create_shared("passed", 0).unwrap().as_fd()).unwrap();
    assert_eq!(sender.send_copy(Header::default(), &[]), Sent::Full);
    receiver.notified();
    assert_eq!(sender.send_copy(Header::default(), &[]), Sent::Left);
    receiver.take_descriptor().unwrap();
}

#[test]
fn descriptors_that_are_never_taken_do_not_pile_up() {
    let (mut sender, mut receiver) = pair();
    let file = create_shared("passed", 0).unwrap();
    for _ in 0..600 {
        sender.send_descriptor(file.as_fd()).unwrap();
        receiver.notified();
    }
    assert_eq!(receive(&mut receiver), Err(ErrorKind::Protocol));
}
