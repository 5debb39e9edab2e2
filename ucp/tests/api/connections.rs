//! Endpoints, listeners and byte streams.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use ucp::ErrorKind::{Cancelled, Closed, InUse, InvalidAddress, Rejected};
use ucp::{ByteStream, MemoryKind::Host, Packed, Result};

use crate::{LONG, Pair, context, kind, pair, pairs, pattern, unserved, until};

#[test]
fn a_listener_admits_and_rejects() -> Result<()> {
    let (server, client) = (context("shm").worker()?, context("shm").worker()?);
    let listener = server.listen("localhost:0")?;
    assert_eq!(kind(server.listen(listener.address())), InUse);
    assert_eq!(kind(client.connect("no port", b"")), InvalidAddress);

    let unwanted = client.connect(listener.address(), b"stranger")?;
    assert_eq!(listener.next().wait()?.private_data(), b"stranger");
    assert_eq!(kind(unwanted.send_synchronous(1, ()).wait()), Rejected);

    let to_server = client.connect(("localhost", listener.address().port()), b"friend")?;
    let to_client = server.accept(listener.next().wait()?)?;
    to_server.send(1, "hello").wait()?;
    assert_eq!(to_server.path(5, Host, Host)?.transport, "shm");
    assert!(client.counters().iter().any(|counter| counter.transport == "shm"));
    let calls = client.inbox(1)?;
    to_client.send_active(1, b"", ()).wait()?;
    let _kept = calls.next().wait()?;
    to_server.close().wait()?;
    assert_eq!(kind(to_client.watch().wait()), Closed);
    assert_eq!(to_client.claim(1).wait()?.into_vec().wait()?, b"hello");
    Ok(())
}

#[test]
fn only_the_last_handle_ends_an_endpoint() {
    let Pair { to_bob, bob: _bob, .. } = pair("tcp");
    let mut receive = to_bob.receive(1, vec![0u8]).start();
    let mut send = to_bob.send(1, pattern(LONG)).start();
    to_bob.clone().abort();
    to_bob.clone().close().wait().unwrap();
    assert!(!receive.is_done() && !send.is_done());
    to_bob.abort();
    assert_eq!((kind(receive.wait()), kind(send.wait())), (Cancelled, Cancelled));
}

#[test]
fn reads_ignore_where_writes_end() -> Result<()> {
    let Pair { to_bob, to_alice, .. } = pair("shm");
    let full = to_alice.read_full(vec![0u8; 4]).start();
    ["ab", "cdef"].into_iter().try_for_each(|text| to_bob.write(text).wait())?;
    to_bob.end_stream().wait()?;
    assert_eq!(full.wait()?, (b"abcd".to_vec(), 4));
    assert_eq!(to_alice.read(&mut [0u8; 8]).wait()?, 2);
    assert_eq!(to_alice.read(&mut [0u8; 8]).wait()?, 0);
    Ok(())
}

#[test]
fn a_read_into_a_writer_hands_its_bytes_on_as_they_come() -> Result<()> {
    let (alice, bob) = (unserved()?, unserved()?);
    let (to_bob, to_alice) = (alice.endpoint(bob.address())?, bob.endpoint(alice.address())?);
    let (mut output, input) = UnixStream::pair().unwrap();
    output.set_nonblocking(true).unwrap();
    let mut read = to_alice.read_full(Packed::new(input, 6)).start();
    let (_first_half, mut seen) = (to_bob.write("abc").start(), [0; 3]);
    until([&alice, &bob], || output.read_exact(&mut seen).is_ok());
    assert!(seen == *b"abc" && !read.is_done());
    Ok(())
}

#[test]
fn a_byte_stream_delivers_everything_written_before_it_was_dropped() -> io::Result<()> {
    for Pair { alice, to_bob, to_alice, .. } in pairs() {
        let writer = thread::spawn(move || {
            let (_alice, mut stream) = (alice, ByteStream::new(to_bob));
            stream.write_all(&pattern(LONG + 1))?;
            stream.flush()
        });
        let mut bytes = Vec::new();
        ByteStream::new(to_alice).read_to_end(&mut bytes)?;
        assert!(bytes == pattern(LONG + 1));
        writer.join().unwrap()?;
    }
    Ok(())
}

#[test]
fn a_byte_stream_that_has_failed_still_takes_an_empty_read() -> std::io::Result<()> {
    let Pair { to_bob, to_alice, .. } = crate::pair("shm");
    let mut stream = ByteStream::new(to_alice);
    to_bob.write("first").wait()?;
    stream.read_exact(&mut [0; 5])?;
    let _under_way = to_bob.send_synchronous(1, ()).start();
    to_bob.abort();
    assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    assert_eq!(stream.read(&mut [])?, 0);
    Ok(())
}

#[test]
fn the_longest_duration_in_a_setting_means_no_limit() -> Result<()> {
    let mut settings = crate::context("tcp").settings().clone();
    let never = std::time::Duration::MAX;
    (settings.connect_timeout, settings.close_timeout, settings.network_timeout) =
        (never, never, never);
    let context = ucp::Context::with_settings(settings)?;
    let (alice, bob) = (context.worker()?, context.worker()?);
    let to_bob = alice.endpoint(bob.address())?;
    to_bob.send(1, "in time").wait()?;
    to_bob.close().wait()?;
    assert_eq!(bob.claim(1).wait()?.into_vec().wait()?, b"in time");
    Ok(())
}

#[test]
fn a_dial_ends_when_it_is_answered_and_each_end_knows_the_other() -> Result<()> {
    let [client, server] = [(); 2].map(|()| context("tcp").worker().unwrap());
    let listener = server.listen("127.0.0.1:0")?;
    let name = format!(" localhost:{}\n", listener.address().port());
    std::thread::scope(|threads| {
        let dial = || threads.spawn(|| client.dial(&name, b"hello").wait());
        let rejected = dial();
        drop(listener.next().wait()?);
        assert_eq!(kind(rejected.join().unwrap()), Rejected);

        let (admitted, request) = (dial(), listener.next().wait()?);
        assert!(request.private_data() == b"hello" && !admitted.is_finished());
        let from = request.client_address();
        let (to_client, to_server) = (server.accept(request)?, admitted.join().unwrap()?);
        assert_eq!(to_server.peer_address(), Some(listener.address()));
        assert_eq!(to_client.peer_address(), Some(from));
        assert_eq!(client.endpoint(server.address())?.peer_address(), None);
        Ok(())
    })
}

#[test]
fn a_dial_fails_where_nothing_listens() -> Result<()> {
    let worker = context("tcp").worker()?;
    // It keeps the port, and does not listen.
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    let error = worker.dial(address, b"").wait().unwrap_err().to_string();
    assert!(error.contains("refused") && error.contains(&address.to_string()), "{error}");
    let error = worker.dial("localhost", b"").wait().unwrap_err();
    assert!(error.kind() == InvalidAddress && error.to_string().contains("localhost"));
    Ok(())
}

#[test]
fn a_byte_stream_keeps_its_bytes_whatever_the_lengths_of_its_calls() -> io::Result<()> {
    const LENGTHS: [usize; 8] = [1, 64, 8191, 8192, 8193, 100_000, 5, 3 << 20];
    let bytes = pattern(20 << 20);
    for Pair { to_bob, to_alice, .. } in pairs() {
        let (mut from, mut to) = (ByteStream::new(to_bob), ByteStream::new(to_alice));
        std::thread::scope(|threads| {
            let mut rest = &bytes[..];
            let writer = threads.spawn(move || {
                for len in LENGTHS.into_iter().cycle() {
                    // The buffer is the writer's again as soon as the call returns.
                    let mut lent = rest.split_off(..len.min(rest.len())).unwrap().to_vec();
                    from.write_all(&lent)?;
                    std::hint::black_box(&mut lent).fill(0);
                    if rest.is_empty() {
                        break;
                    }
                }
                from.flush()
            });
            let (mut got, mut room) = (Vec::new(), vec![0; 3 << 20]);
            for len in LENGTHS.into_iter().rev().cycle() {
                match to.read(&mut room[..len])? {
                    0 => break,
                    len => got.extend_from_slice(&room[..len]),
                }
            }
            assert!(got == bytes);
            writer.join().unwrap()
        })?;
    }
    Ok(())
}
