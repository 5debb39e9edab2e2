//! Callers that are no peers, and a peer that writes nonsense.

use std::io::{ErrorKind::WouldBlock, IoSlice, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use socket2::{SockAddr, Socket, Type};
use ucp::{Address, Endpoint, ErrorKind, Tags};
use ucr_test::Random;

use crate::process::{Line, Usage, skip};
use crate::rig::*;

crate::cases! {
    each_kind_of_stranger_loses_its_own_connection: ALL;
    a_thousand_strangers_do_not_keep_a_peer_out: SOCKETS;
    clients_wait_in_the_kernel_while_the_server_is_away: TCP;
    a_stranger_cannot_leave_descriptors_behind: SHM;
    a_peer_that_scribbles_on_the_ring_is_cut_off: SHM;
}

const GREETING: &[u8] = b"UCH\x04";
const HELLO_LEN: usize = 200;

fn unix_socket_of(address: &Address) -> SockAddr {
    SockAddr::unix(format!("\0ucr-{:016x}", address.id())).unwrap()
}

/// Where a peer on `transport` calls the worker at `address`.
pub fn door_of(address: &Address, transport: &str) -> SockAddr {
    if transport == "tcp" { socket_of(address).into() } else { unix_socket_of(address) }
}

pub fn call(place: impl Into<SockAddr>, words: &[u8]) -> Socket {
    let place = place.into();
    let mut socket = Socket::new(place.domain(), Type::STREAM, None).unwrap();
    socket.connect(&place).unwrap();
    socket.write_all(words).unwrap();
    socket
}

#[track_caller]
fn expect_hang_up(mut socket: Socket, within: u64, who: &str) {
    socket.set_read_timeout(Some(Duration::from_secs(within))).unwrap();
    let read = socket.read_to_end(&mut Vec::new());
    assert!(!read.is_err_and(|error| error.kind() == WouldBlock), "{who} was kept for {within} s");
}

/// All that a real peer sends to connect to `server` and deliver a message with tag 1.
fn eavesdrop(server: &ucp::Worker) -> Vec<u8> {
    let (relay, client) = (TcpListener::bind("127.0.0.1:0").unwrap(), worker("tcp"));
    let peer = client.endpoint(&moved_to(server.address(), relay.local_addr().unwrap())).unwrap();
    let _send = peer.send(1, "once").start();
    let mut ends = [relay.accept().unwrap().0.into(), call(socket_of(server.address()), b"")];
    let mut said = [Vec::new(), Vec::new()];
    ends.iter().for_each(|end| end.set_nonblocking(true).unwrap());
    until(&client, || {
        for side in 0..2 {
            let start = said[side].len();
            let _ = ends[side].read_to_end(&mut said[side]);
            ends[1 - side].write_all(&said[side][start..]).unwrap();
        }
        server.claim(1).now().unwrap().is_some()
    });
    assert!(said[0].starts_with(GREETING));
    said[0].clone()
}

/// What each kind says. Only the silent one has to be waited for.
fn strangers(server: &ucp::Worker) -> [(&'static str, Vec<u8>); 5] {
    [
        ("another protocol", b"GET / HTTP/1.1\r\n\r\n".to_vec()),
        ("no secret", [GREETING, &pattern(1, 1100)].concat()),
        ("a replay", eavesdrop(server)),
        ("a huge length", [GREETING, &[0xff; 1100]].concat()),
        ("silence", Vec::new()),
    ]
}

fn each_kind_of_stranger_loses_its_own_connection(transport: &'static str) {
    let me = worker(transport);
    let (_process, peer) = bystander(&me, transport);
    let listener = me.listen("127.0.0.1:0").unwrap();
    let kinds = strangers(&me);
    let places = [socket_of(me.address()).into(), unix_socket_of(me.address())];
    let calls = places.map(|at| [0, 1, 2, 3, 4].map(|it| (it, call(at.clone(), &kinds[it].1))));
    let knocks = [0, 3, 4].map(|kind| (kind, call(listener.address(), &kinds[kind].1)));
    for (kind, socket) in calls.into_iter().flatten().chain(knocks) {
        expect_hang_up(socket, if kinds[kind].1.is_empty() { 10 } else { 3 }, kinds[kind].0);
    }
    converse(&peer);
    assert!(
        me.claim(Tags::ANY).now().unwrap().is_none() && listener.next().now().unwrap().is_none()
    );
}

pub fn allow_descriptors(count: u64) {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, count, hard)
        .unwrap_or_else(|_| skip(format!("it needs `ulimit -n {count}`")));
}

fn a_thousand_strangers_do_not_keep_a_peer_out(transport: &'static str) {
    allow_descriptors(2000);
    let me = worker(transport);
    let (server, address) = peer_with(
        &me,
        || worker(transport),
        |parent, line| {
            line.say(&strangers(parent.worker())[2].1);
            parent.worker().receive(2, ()).wait().unwrap();
            echo(parent);
        },
    );
    let (replay, before) = (server.line.hear(), Usage::of(server.pid));
    // Most say nothing or stop half-way, as those hold their places longest. Some repeat a whole hello.
    let hello = &replay[..HELLO_LEN];
    let words = [&[][..], hello, GREETING, &hello[..HELLO_LEN / 2], b"GET /\r\n", &replay];
    let door = door_of(&address, transport);
    let _crowd: Vec<_> = (0..1000).map(|it| call(door.clone(), words[it % 6])).collect();
    let (peer, start, mut most) = (me.endpoint(&address).unwrap(), Instant::now(), before);
    let mut send = peer.send_synchronous(2, ()).start();
    until(&me, || {
        let now = Usage::of(server.pid);
        most.descriptors = most.descriptors.max(now.descriptors);
        most.memory = most.memory.max(now.memory);
        send.is_done()
    });
    eprintln!(
        "the peer got in after {:.1?}; the server went from {before:?} to {most:?}",
        start.elapsed()
    );
    send.wait().unwrap();
    assert!(start.elapsed() < Duration::from_secs(10));
    assert!(most.descriptors < before.descriptors + 140 && most.memory < before.memory + (2 << 20));
    converse(&peer);
}

fn clients_wait_in_the_kernel_while_the_server_is_away(transport: &'static str) {
    const CLIENTS: usize = 400;
    let me = worker(transport);
    let (server, _) = peer_with(
        &me,
        || worker(transport),
        |parent, line| {
            let listener = parent.worker().listen("127.0.0.1:0").unwrap();
            line.say(listener.address().to_string().as_bytes());
            line.hear();
            let accept = |_| parent.worker().accept(listener.next().wait().unwrap()).unwrap();
            let clients: Vec<_> = (0..CLIENTS).map(accept).collect();
            clients.iter().for_each(|client| _ = client.receive(1, ()).wait().unwrap());
        },
    );
    let (place, before) = (String::from_utf8(server.line.hear()).unwrap(), Usage::of(server.pid));
    let clients: Vec<_> = (0..CLIENTS).map(|_| me.connect(&place, b"").unwrap()).collect();
    let held = || Usage::of(server.pid).descriptors - before.descriptors;
    until(&me, || held() >= 128);
    me.claim(1).wait_for(Duration::from_millis(300)).unwrap_err();
    assert!(held() <= 260, "the server holds {} clients", held());
    server.line.say(b"");
    clients.iter().for_each(|client| client.send(1, ()).wait().unwrap());
    server.join();
}

fn a_stranger_cannot_leave_descriptors_behind(transport: &'static str) {
    let me = worker(transport);
    let before = Usage::here().descriptors;
    for count in [1, 2, 3, 50] {
        let (mut socket, gifts) = (call(unix_socket_of(me.address()), b""), vec![2; count]);
        let (words, gifts) = ([IoSlice::new(b"gifts")], [ControlMessage::ScmRights(&gifts)]);
        sendmsg::<()>(socket.as_raw_fd(), &words, &gifts, MsgFlags::empty(), None).unwrap();
        let _ = socket.read_to_end(&mut Vec::new());
    }
    until(&me, || Usage::here().descriptors == before);
}

/// Where this process has rings mapped.
fn rings() -> Vec<(usize, usize)> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let range = |line: &str| {
        let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
        (ends.next().unwrap(), ends.next().unwrap())
    };
    maps.lines().filter(|line| line.contains("ucr-ring")).map(range).collect()
}

/// Writes random words all over the two rings that the process has not `inherited`, for ever.
fn scribble(seed: u64, inherited: &[(usize, usize)]) -> ! {
    let (mut rings, mut random) = (rings(), Random::new(seed));
    rings.retain(|ring| !inherited.contains(ring));
    assert_eq!(rings.len(), 2);
    // Two rounds in three spare one ring, so that both ends' checks are reached.
    let rings = [&rings[..1], &rings[1..], &rings][seed as usize % 3];
    loop {
        for &(start, end) in rings {
            let reach = (end - start).min(1 << (8 + random.up_to(14)));
            let word = std::ptr::with_exposed_provenance_mut::<u32>(
                start + 4 * random.up_to(reach / 4 - 1),
            );
            // Small numbers are the likeliest to pass for a new frame.
            // SAFETY: the word lies in a mapping that nothing in this process uses any more.
            unsafe { word.write_volatile(random.word() as u32 >> random.up_to(12)) };
        }
    }
}

fn a_peer_that_scribbles_on_the_ring_is_cut_off(transport: &'static str) {
    let me = worker_with(transport, &[("UCX_LOG_LEVEL", "error")]);
    let (_process, other) = bystander(&me, transport);
    let mut kinds = Vec::new();
    // Now and then the nonsense spells a farewell, so a short run goes on if it was unlucky.
    let are_caught = |kinds: &[ErrorKind]| {
        kinds.iter().filter(|&&kind| kind == ErrorKind::Protocol).count() > kinds.len() * 3 / 4
    };
    for seed in 0..300 {
        if seed >= by_form(12, 300) && are_caught(&kinds) {
            break;
        }
        let inherited = rings();
        let go_mad = |parent: &Endpoint, _: &Line| {
            parent.send_synchronous(1, ()).wait().unwrap();
            scribble(seed, &inherited);
        };
        let (process, address) = peer_with(&me, || worker_with(transport, &[UNSERVED]), go_mad);
        let peer = me.endpoint(&address).unwrap();
        peer.receive(1, ()).wait().unwrap();
        // A ring is looked at only when it is used, and envelopes fill it with no need for credit.
        let mut sends = Vec::new();
        until(&me, || {
            sends.extend((0..16).map(|tag| peer.send_synchronous(tag, ()).start()));
            peer.failure().is_some()
        });
        kinds.extend(peer.failure().map(|error| error.kind()));
        sends.into_iter().for_each(|send| drop(send.wait()));
        process.kill();
        converse(&other);
    }
    assert!(are_caught(&kinds), "{kinds:?}");
}
