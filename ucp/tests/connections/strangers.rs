//! Callers that are not peers lose their own connection, and nothing else happens.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use ucp::{Address, Worker};

use crate::rig::*;

/// The address's last entry is its loopback socket: a port, an IPv4 address, then the checksum.
fn port(worker: &Worker) -> SocketAddr {
    let bytes = worker.address().to_bytes();
    let [low, high, 127, 0, 0, 1, _, _, _, _] = *bytes.last_chunk().unwrap() else {
        panic!("not loopback")
    };
    ([127, 0, 0, 1], u16::from_le_bytes([low, high])).into()
}

#[test]
fn another_protocol_is_hung_up_on() {
    let (a, b) = (worker("tcp"), worker("tcp"));
    let mut stranger = TcpStream::connect(port(&b)).unwrap();
    stranger.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert!(!matches!(stranger.read(&mut [0]), Ok(1)));
    deliver(&a, endpoint(&a, b.address()), &b, 1, 8);
}

#[test]
fn a_silent_crowd_does_not_keep_a_peer_out() {
    let (a, b) = (worker("tcp"), worker("tcp"));
    let _crowd: Vec<_> = (0..200).map(|_| TcpStream::connect(port(&b)).unwrap()).collect();
    deliver(&a, endpoint(&a, b.address()), &b, 1, 8);
}

#[test]
fn an_address_with_the_wrong_secret_connects_to_nothing() {
    for transports in TRANSPORTS {
        let (a, b) = (worker(transports), worker(transports));
        let mut bytes = b.address().to_bytes();
        let end = bytes.len() - 4;
        bytes[14] ^= 1;
        let checksum = blake3::hash(&bytes[..end]);
        bytes[end..].copy_from_slice(&checksum.as_bytes()[..4]);
        let forged = endpoint(&a, &Address::from_bytes(&bytes).unwrap());
        let error = send(&a, forged, 1, 8).wait(&[&a, &b]).unwrap_err();
        assert!(error.to_string().contains("secret"), "{error}");
        deliver(&a, endpoint(&a, b.address()), &b, 1, 9);
    }
}
