//! Two workers connect over TCP through a relay, which changes what they say as the input describes.
//!
//! They speak in turns: the knock, the admission, the hello, the challenge, the proof, the verdict, and
//! then the channel's frames.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use ucp::Worker;

use super::{Input, worker};

/// How many of the bytes said in `turn` a proof covers. The verdict is not among them, and a client
/// that has heard one too early sends frames straight after its proof.
fn proven(turn: u8) -> usize {
    match turn {
        2 | 3 => usize::MAX,
        4 => blake3::OUT_LEN,
        _ => 0,
    }
}

/// Changes `bytes` as the input has it for `turn`.
fn edit(mut input: Input, turn: u8, bytes: &mut Vec<u8>) {
    while !input.0.is_empty() {
        let (choice, value) = (input.byte(), input.byte());
        let place = usize::from(u16::from_le_bytes([input.byte(), input.byte()]));
        match (choice % 8 == turn % 8, choice / 8 % 8, place.checked_rem(bytes.len())) {
            (true, 0, Some(place)) => bytes.truncate(place),
            (true, 1, _) => bytes.extend(std::iter::repeat_n(value, place % 2048)),
            (true, _, Some(place)) => bytes[place] ^= value,
            _ => {}
        }
    }
}

/// Makes all the progress that there is to make.
fn settle(worker: &Worker) {
    while worker.progress() || !worker.enter().arm() {}
}

/// A handshake that was altered connects nobody, and one that was not delivers a message.
pub fn handshake(bytes: &[u8]) {
    thread_local!(static RELAY: TcpListener = TcpListener::bind("127.0.0.1:0").unwrap());
    let (client, server) = (worker(), worker());
    let listener = server.listen("127.0.0.1:0").unwrap();
    let to_server = client.connect(RELAY.with(|it| it.local_addr().unwrap()), b"knock").unwrap();
    let mut send = to_server.send(1, vec![9u8; 100]).start();
    let mut receive = server.receive(1, vec![0u8; 100]).start();
    let mut ends = [RELAY.with(|it| it.accept().unwrap().0), {
        TcpStream::connect(listener.address()).unwrap()
    }];
    for end in &ends {
        end.set_nonblocking(true).unwrap();
        end.set_nodelay(true).unwrap();
        // A port that lingered after each input would soon leave none.
        socket2::SockRef::from(end).set_linger(Some(Duration::ZERO)).unwrap();
    }
    let (mut to_client, mut is_edited, mut is_forged, mut turn) = (None, false, false, 0);
    let mut silences = 0;
    while (silences < 2 || !is_edited) && !receive.is_done() && to_server.failure().is_none() {
        let side = usize::from(turn % 2);
        settle(&server);
        if let Some(request) = listener.next().now().unwrap() {
            to_client = Some(server.accept(request).unwrap());
        }
        settle([&client, &server][side]);
        let mut said = Vec::new();
        let _ = ends[side].read_to_end(&mut said);
        silences += usize::from(said.is_empty());
        if !said.is_empty() {
            let mut heard = said.clone();
            edit(Input(bytes), turn, &mut heard);
            is_edited |= heard != said;
            is_forged |= said.iter().zip(&heard).take(proven(turn)).any(|(a, b)| a != b);
            let _ = ends[1 - side].write_all(&heard);
            turn += 1;
        }
    }
    assert!(!(is_forged && receive.is_done()), "an altered handshake was accepted");
    assert!(is_edited || receive.wait().is_ok_and(|(got, _)| got == [9; 100]));
    drop(ends);
    to_client.into_iter().chain([to_server]).for_each(ucp::Endpoint::abort);
    while !send.is_done() {}
}
