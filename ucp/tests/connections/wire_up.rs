//! Making connections.

use ucp::{Context, ErrorKind, MemoryKind, Settings};

use crate::rig::*;

#[test]
fn a_first_send_does_not_wait_for_the_peer_to_call_in() {
    for transports in TRANSPORTS {
        let (a, b) = (worker(transports), worker(transports));
        send(&a, endpoint(&a, b.address()), 1, 100).wait(&[&a]).unwrap();
        assert_eq!(receive(&b, None, 1, 100).wait(&[&b]).unwrap(), pattern(1, 100));
    }
}

#[test]
fn a_long_send_arrives_while_its_sender_is_away() {
    for transports in ["shm", "shm,cma", "tcp"] {
        let (a, b) = (worker(transports), worker(transports));
        let sent = send(&a, endpoint(&a, b.address()), 1, LONG);
        assert!(receive(&b, None, 1, LONG).wait(&[&b]).unwrap() == pattern(1, LONG));
        sent.wait(&[&a]).unwrap();
    }
}

#[test]
fn both_sides_connecting_at_once_keep_every_message_in_order() {
    for transports in TRANSPORTS {
        let context = context(transports, &[("UCR_SERVICE_THREAD", "n")]);
        // The rounds differ in how far one handshake gets before the other starts and steps.
        for round in 0..48 {
            let (a, b) = (context.worker().unwrap(), context.worker().unwrap());
            let (to_b, to_a) = (endpoint(&a, b.address()), endpoint(&b, a.address()));
            let mut sends = vec![send(&a, to_b, 7, 1)];
            (0..round % 4).for_each(|_| _ = (a.progress(), b.progress()));
            sends.push(send(&b, to_a, 7, 1));
            (0..round / 4 % 3).for_each(|_| _ = (b.progress(), b.progress(), a.progress()));
            sends.extend([send(&a, to_b, 7, 2), send(&b, to_a, 7, 2)]);
            for (worker, len) in [(&a, 1), (&a, 2), (&b, 1), (&b, 2)] {
                assert_eq!(receive(worker, None, 7, 8).wait(&[&a, &b]).unwrap().len(), len);
            }
            sends.into_iter().for_each(|sent| _ = sent.wait(&[&a, &b]).unwrap());
        }
    }
}

#[test]
fn an_endpoint_that_is_never_used_opens_nothing() {
    let (a, b) = (worker("all"), worker("all"));
    let peer = endpoint(&a, b.address());
    (0..1000).for_each(|_| _ = a.progress());
    assert!(!a.enter().is_connected(peer));
    deliver(&a, peer, &b, 1, 8);
    assert!(a.enter().is_connected(peer));
}

#[test]
fn the_best_transport_that_both_have_is_used() {
    for (ours, theirs, used) in
        [("all", "all", "shm"), ("all", "tcp", "tcp"), ("^sm", "all", "tcp"), ("sm", "all", "shm")]
    {
        let (a, b) = (worker(ours), worker(theirs));
        let peer = endpoint(&a, b.address());
        deliver(&a, peer, &b, 1, 8);
        assert_eq!(
            a.enter().path(peer, 8, MemoryKind::Host, MemoryKind::Host).unwrap().transport,
            used
        );
    }
}

#[test]
fn a_crowd_that_dials_at_once_all_gets_in() {
    for transports in TRANSPORTS {
        let (context, server) = (context(transports, &[]), worker(transports));
        let clients: Vec<_> = (0..24).map(|_| context.worker().unwrap()).collect();
        let sends: Vec<_> = (0..)
            .zip(&clients)
            .map(|(tag, client)| send(client, endpoint(client, server.address()), tag, 500))
            .collect();
        for tag in 0..sends.len() as u64 {
            assert_eq!(
                receive(&server, None, tag, 500).wait(&[&server]).unwrap(),
                pattern(tag, 500)
            );
        }
    }
}

#[test]
fn a_socket_directory_is_used_and_left_empty() {
    let directory = std::env::temp_dir().join(format!("ucr-sockets-{}", std::process::id()));
    std::fs::create_dir(&directory).unwrap();
    let worker =
        context("shm", &[("UCR_SOCKET_DIR", directory.to_str().unwrap())]).worker().unwrap();
    assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 1);
    drop(worker);
    std::fs::remove_dir(&directory).unwrap();
}

#[test]
fn a_choice_of_transports_that_leaves_no_path_says_so() {
    for (list, cause) in [
        ("rc", "leaves no path"),
        ("^sm,tcp,self", "leaves no path"),
        ("tpc,self", "\"tpc\" is not a transport"),
    ] {
        let mut settings = Settings::default();
        settings.set("UCX_TLS", list).unwrap();
        let message = Context::with_settings(settings).err().unwrap().to_string();
        assert!(message.contains("UCX_TLS") && message.contains(cause), "{message}");
    }
    // A job of one rank needs no path, so these fail only when there is a peer.
    for list in ["rc,self", "^sm,tcp"] {
        let error = worker(list).enter().endpoint(worker("all").address()).unwrap_err();
        assert!(error.to_string().contains(&format!("UCX_TLS={list}")), "{error}");
    }
    let error = worker("shm").enter().endpoint(worker("tcp").address()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unreachable && error.to_string().contains("UCX_TLS=shm"),
        "{error}"
    );
}
