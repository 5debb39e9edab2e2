//! Peers that connect slowly, or all at once. They have no service thread, so each case decides who moves when.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use ucp::Worker;

use crate::process::Usage;
use crate::rig::*;
use crate::strangers::{allow_descriptors, call, door_of};

crate::cases! {
    hundreds_of_peers_that_stall_while_they_connect_all_get_in: BOTH;
    a_peer_that_is_slower_than_any_stranger_keeps_its_place: BOTH;
    a_peer_calls_again_as_often_as_it_is_asked_to: TCP;
    an_admitted_client_may_be_slower_than_a_silent_network: BOTH;
    a_peer_on_this_host_is_accepted_on_its_first_message: SHM;
    a_peer_whose_call_is_waiting_is_not_called: SHM;
}

/// What an acceptor says to a caller that it drops for its slowness.
const TOO_SLOW: &[u8] = b"UCS!";

/// Has a worker do all that it can without its peers.
fn settle(worker: &Worker) {
    while worker.progress() || !worker.enter().arm() {}
}

fn hundreds_of_peers_that_stall_while_they_connect_all_get_in(transport: &'static str) {
    const PEERS: u64 = 300;
    allow_descriptors(4000);
    let server = worker_with(transport, &[UNSERVED]);
    let clients = Vec::from_iter((0..PEERS).map(|_| server.context().worker().unwrap()));
    let peers = Vec::from_iter(clients.iter().map(|it| it.endpoint(server.address()).unwrap()));
    let sends = Vec::from_iter((0..).zip(&peers).map(|(tag, it)| it.send(tag, ()).start()));
    let before = Usage::here().descriptors;
    // No caller has moved since it dialled, and none is left in the kernel's queue behind the others.
    let mut waits = 0..200;
    until(&server, || {
        std::thread::sleep(Duration::from_millis(10));
        settle(&server);
        waits.next().expect("some callers were not taken");
        Usage::here().descriptors >= before + PEERS as usize
    });
    for ((tag, client), mut send) in (0..).zip(&clients).zip(sends) {
        let mut receive = server.receive(tag, ()).start();
        until(&server, || {
            settle(client);
            send.is_done() && receive.is_done()
        });
        assert!(send.wait().is_ok() && receive.wait().is_ok());
    }
}

/// Between any two of its steps a crowd comes, and waits until the first of it has been dropped.
fn a_peer_that_is_slower_than_any_stranger_keeps_its_place(transport: &'static str) {
    let [me, server] = [(); 2].map(|()| worker_with(transport, &[UNSERVED]));
    let peer = me.endpoint(server.address()).unwrap();
    let mut send = peer.send(1, ()).start();
    for _ in 0..4 {
        let door = door_of(server.address(), transport);
        let mut crowd = Vec::from_iter((0..130).map(|_| call(door.clone(), b"")));
        let mut farewell = Vec::new();
        crowd[0].set_nonblocking(true).unwrap();
        until(&server, || crowd[0].read_to_end(&mut farewell).is_ok());
        settle(&me);
        if send.is_done() {
            assert_eq!(farewell, TOO_SLOW);
            return send.wait().unwrap();
        }
    }
    panic!("it never got in");
}

fn a_peer_calls_again_as_often_as_it_is_asked_to(transport: &'static str) {
    let (me, crowded) = (worker(transport), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = moved_to(worker(transport).address(), crowded.local_addr().unwrap());
    let peer = me.endpoint(&address).unwrap();
    let send = peer.send(1, ()).start();
    crowded.set_nonblocking(true).unwrap();
    for _ in 0..10 {
        until(&me, || {
            assert_eq!(peer.failure(), None);
            crowded.accept().is_ok_and(|(mut socket, _)| socket.write_all(TOO_SLOW).is_ok())
        });
    }
    drop(crowded);
    assert!(send.wait().unwrap_err().error.to_string().contains("refused"));
}

fn an_admitted_client_may_be_slower_than_a_silent_network(transport: &'static str) {
    let settings = [UNSERVED, ("UCR_NETWORK_TIMEOUT", "1s")];
    let [client, server] = [(); 2].map(|()| worker_with(transport, &settings));
    let listener = server.listen("127.0.0.1:0").unwrap();
    let to_server = client.connect(listener.address(), b"").unwrap();
    settle(&client);
    let to_client = server.accept(listener.next().wait().unwrap()).unwrap();
    server.claim(1).wait_for(Duration::from_millis(1500)).unwrap_err();
    let (_send, mut receive) = (to_server.send(1, ()).start(), to_client.receive(1, ()).start());
    until(&server, || {
        settle(&client);
        receive.is_done()
    });
    receive.wait().unwrap();
}

fn a_peer_on_this_host_is_accepted_on_its_first_message(transport: &'static str) {
    let [caller, callee] = [(); 2].map(|()| worker_with(transport, &[UNSERVED]));
    let peer = caller.endpoint(callee.address()).unwrap();
    let mut send = peer.send(1, ()).start();
    settle(&callee);
    settle(&caller);
    assert!(send.is_done() && send.wait().is_ok());
}

/// The second to send can make no socket, and needs none.
fn a_peer_whose_call_is_waiting_is_not_called(transport: &'static str) {
    let [first, second] = [(); 2].map(|()| worker_with(transport, &[UNSERVED]));
    let peers =
        [(&first, &second), (&second, &first)].map(|(a, b)| a.endpoint(b.address()).unwrap());
    let _call = peers[0].send(1, ()).start();
    filter_calls(libc::SYS_socket, None, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
    let mut send = peers[1].send(1, ()).start();
    until(&second, || {
        settle(&first);
        send.is_done()
    });
    send.wait().unwrap();
}
