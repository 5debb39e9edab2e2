//! What is particular to TCP, against a bare socket as the peer. The contract itself is checked by
//! the conformance suite.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use socket2::{SockFilter, SockRef};
use ucr_tcp::Tcp;
use ucs::os::Socket;
use ucs::{Error, ErrorKind, Settings, Span};
use uct::{Channel, Control, Header, Interface, Sent, WHOLE_FRAME};

const TIMEOUT: Duration = Duration::from_secs(2);

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

static PAYLOAD: [u8; 1 << 20] = [7; 1 << 20];

fn connect(network_timeout: Duration) -> (Box<dyn Channel>, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = Socket::dial(&listener.local_addr().unwrap().into()).unwrap();
    let (peer, _) = listener.accept().unwrap();
    peer.set_nodelay(true).unwrap();
    peer.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut settings = Settings::default();
    settings.network_timeout = network_timeout;
    (Tcp::new(&settings).channel(Control::Socket(socket), 0).unwrap(), peer)
}

fn head(len: u32) -> Vec<u8> {
    [&len.to_le_bytes()[..], &[0; 12]].concat()
}

fn send(channel: &mut dyn Channel, len: usize) -> Sent {
    // SAFETY: the payload is static.
    unsafe { channel.send(Header::default(), &[], PAYLOAD[..len].into()) }
}

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(Instant::now() < deadline, "waited in vain");
    }
}

/// Looks after a channel that receives nothing, for `time` or until it fails.
fn tend(channel: &mut dyn Channel, time: Duration) -> Option<Error> {
    let start = Instant::now();
    let mut trim = Some(start);
    while start.elapsed() < time {
        channel.flush();
        if trim.is_some_and(|at| at <= Instant::now()) {
            trim = channel.trim(Instant::now());
        }
        if let Err(cause) = channel.receive() {
            return Some(cause);
        }
        sleep(Duration::from_millis(10));
    }
    None
}

fn close_window(channel: &mut dyn Channel) {
    while send(channel, PAYLOAD.len()) != Sent::Full {}
}

/// Makes the peer's host drop every packet of the connection, as a dead network does.
fn silence(peer: &TcpStream) {
    let drop_all = SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0);
    SockRef::from(peer).attach_filter(&[drop_all]).unwrap();
}

#[track_caller]
fn expect_timeout(channel: &mut dyn Channel) {
    let cause = tend(channel, PATIENCE).expect("the silence is noticed");
    assert_eq!(cause.kind(), ErrorKind::PeerLost);
    assert!(cause.to_string().contains("UCR_NETWORK_TIMEOUT"), "{cause}");
}

#[test]
fn the_first_frame_of_a_burst_leaves_at_once_and_the_rest_together() {
    let (mut channel, mut peer) = connect(Duration::MAX);
    for _ in 0..2 {
        assert_eq!(send(&mut *channel, 8), Sent::Left);
        let Sent::Held(_) = send(&mut *channel, 5000) else { panic!("it was not gathered") };
        let Sent::Held(last) = send(&mut *channel, 0) else { panic!("it was not gathered") };
        assert_eq!(channel.flush(), last);
        let expected = [head(8), vec![7; 8], head(5000), vec![7; 5000], head(0)].concat();
        let mut found = vec![0; expected.len()];
        peer.read_exact(&mut found).unwrap();
        assert_eq!(found, expected);
    }
}

#[test]
fn a_frame_that_trickles_in_arrives_in_one_piece() {
    let (mut channel, mut peer) = connect(PATIENCE);
    for byte in [head(30), vec![7; 30]].concat() {
        assert!(channel.receive().unwrap().is_none());
        channel.trim(Instant::now());
        channel.trim(Instant::now());
        peer.write_all(&[byte]).unwrap();
    }
    let frame = eventually(|| channel.receive().unwrap());
    // SAFETY: the frame has just been received.
    assert_eq!((unsafe { frame.payload.to_vec() }, frame.more), (vec![7; 30], 0));
}

#[test]
fn a_stream_of_long_frames_is_hardly_copied() {
    let (mut channel, mut peer) = connect(PATIENCE);
    let frame = [&head(PAYLOAD.len() as u32)[..], &PAYLOAD].concat();
    let writer = std::thread::spawn(move || peer.write_all(&frame.repeat(8)));
    let mut buffer = vec![0; PAYLOAD.len()];
    for number in 0..8 {
        let first = eventually(|| channel.receive().unwrap());
        assert!(number == 0 || first.payload.len == WHOLE_FRAME, "{first:?}");
        let mut place = Span::from(&mut buffer[first.payload.len..]);
        // SAFETY: the buffer is not touched until the frame has arrived.
        unsafe { channel.land(place) };
        while place.len > 0 {
            let piece = eventually(|| channel.receive().unwrap());
            assert_eq!(piece.payload.address, place.address);
            place = place.skip(piece.payload.len);
        }
    }
    writer.join().unwrap().unwrap();
}

#[test]
fn an_impossible_length_ends_the_channel_after_the_frames_before_it() {
    let (mut channel, mut peer) = connect(PATIENCE);
    peer.write_all(&[head(0), head(u32::MAX), head(0)].concat()).unwrap();
    eventually(|| channel.receive().unwrap());
    for _ in 0..2 {
        assert_eq!(eventually(|| channel.receive().err()).kind(), ErrorKind::Protocol);
    }
    assert_eq!(peer.read(&mut [0]).unwrap(), 0, "the peer is told");
}

#[test]
fn writing_to_a_lost_peer_raises_no_signal() {
    // SAFETY: the default action needs no handler. It ends the tests if the signal is raised.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    for len in [8, 5000] {
        let (mut channel, _) = connect(PATIENCE);
        for _ in 0..100 {
            assert_eq!(send(&mut *channel, len), Sent::Left);
            channel.flush();
        }
        assert_eq!(eventually(|| channel.receive().err()).kind(), ErrorKind::PeerLost);
    }
}

#[test]
fn a_silent_network_ends_an_idle_channel() {
    let (mut channel, peer) = connect(TIMEOUT);
    silence(&peer);
    expect_timeout(&mut *channel);
}

#[test]
fn a_silent_network_ends_a_channel_with_data_in_flight() {
    let (mut channel, peer) = connect(TIMEOUT);
    silence(&peer);
    assert_eq!(send(&mut *channel, 100), Sent::Left);
    expect_timeout(&mut *channel);
}

#[test]
fn a_peer_that_reads_nothing_is_kept_until_its_network_goes_silent() {
    let (mut channel, peer) = connect(TIMEOUT);
    close_window(&mut *channel);
    assert_eq!(tend(&mut *channel, 3 * TIMEOUT), None);
    silence(&peer);
    expect_timeout(&mut *channel);
}
