//! Ending connections in order.

use std::sync::{Arc, Mutex};

use ucp::ErrorKind;

use crate::rig::*;

#[test]
fn closing_an_endpoint_does_not_stop_its_worker_receiving() {
    for transports in TRANSPORTS {
        let (a, b) = (worker(transports), worker(transports));
        let (to_b, to_a) = (endpoint(&a, b.address()), endpoint(&b, a.address()));
        deliver(&a, to_b, &b, 1, 8);
        close(&a, to_b).wait(&[&a]).unwrap();
        (2..20).for_each(|tag| deliver(&b, to_a, &a, tag, if tag % 2 == 0 { 8 } else { LONG }));
    }
}

#[test]
fn sends_go_on_after_their_endpoint_is_closed() {
    for transports in TRANSPORTS {
        let (a, b) = (worker(transports), worker(transports));
        let peer = endpoint(&a, b.address());
        let sends = [send(&a, peer, 1, 8), send(&a, peer, 2, LONG)];
        close(&a, peer).wait(&[&a]).unwrap();
        assert!(receive(&b, None, 2, LONG).wait(&[&a, &b]).unwrap() == pattern(2, LONG));
        assert_eq!(receive(&b, None, 1, 8).wait(&[&b]).unwrap(), pattern(1, 8));
        sends.into_iter().for_each(|sent| _ = sent.wait(&[&a]).unwrap());
    }
}

#[test]
fn closing_and_reopening_from_both_sides_loses_and_reorders_nothing() {
    for transports in TRANSPORTS {
        let (a, b) = (worker(transports), worker(transports));
        let mut sends = Vec::new();
        for round in 0..300usize {
            for (from, to) in [(&a, &b), (&b, &a)].into_iter().skip(round % 3 / 2) {
                let peer = endpoint(from, to.address());
                sends.push((send(from, peer, 5, round), to, round));
                from.enter().release(peer, false);
                (0..round % 7 * 40).for_each(|_| _ = (a.progress(), b.progress()));
            }
        }
        for (sent, to, len) in sends {
            assert_eq!(receive(to, None, 5, 300).wait(&[&a, &b]).unwrap().len(), len);
            sent.wait(&[&a, &b]).unwrap();
        }
    }
}

#[test]
fn completed_sends_survive_their_worker_even_with_unread_input() {
    for transports in TRANSPORTS {
        let (a, b) = (worker(transports), worker(transports));
        let (to_b, to_a) = (endpoint(&a, b.address()), endpoint(&b, a.address()));
        let sends: Vec<_> = (0..400).map(|tag| send(&a, to_b, tag, 8000)).collect();
        let _unread: Vec<_> = (0..100).map(|tag| send(&b, to_a, tag, 8000)).collect();
        sends.into_iter().for_each(|sent| _ = sent.wait(&[&a]).unwrap());
        drop(a);
        for tag in 0..400 {
            assert!(receive(&b, None, tag, 8000).wait(&[&b]).unwrap() == pattern(tag, 8000));
        }
        assert_eq!(watch(&b, to_a).wait(&[&b]).unwrap_err().kind(), ErrorKind::Closed);
        close(&b, to_a).wait(&[&b]).unwrap();
    }
}

#[test]
fn dropping_a_worker_completes_its_open_requests_and_fails_the_matching_receive() {
    for transports in TRANSPORTS {
        let (a, b) = (worker(transports), worker(transports));
        let (to_b, to_a) = (endpoint(&a, b.address()), endpoint(&b, a.address()));
        let open = [send(&a, to_b, 1, LONG), receive(&a, None, 2, 8), watch(&a, to_b)];
        deliver(&a, to_b, &b, 3, 8);
        drop(a);
        open.into_iter()
            .for_each(|op| assert_eq!(op.wait(&[]).unwrap_err().kind(), ErrorKind::Cancelled));
        watch(&b, to_a).wait(&[&b]).unwrap_err();
        assert_eq!(receive(&b, None, 1, LONG).wait(&[&b]).unwrap_err().kind(), ErrorKind::PeerLost);
    }
}

#[test]
fn a_close_by_force_cancels_what_is_open() {
    for transports in TRANSPORTS {
        let (a, b) = (worker(transports), worker(transports));
        let peer = endpoint(&a, b.address());
        let unmatched = send(&a, peer, 1, LONG);
        deliver(&a, peer, &b, 2, 8);
        a.enter().release(peer, true);
        assert_eq!(unmatched.wait(&[&a]).unwrap_err().kind(), ErrorKind::Cancelled);
        deliver(&a, endpoint(&a, b.address()), &b, 3, LONG);
    }
}

#[test]
fn a_listeners_connection_takes_the_best_transport_and_ends_with_either_endpoint() {
    for (transports, used) in [("all", "shm"), ("shm", "shm"), ("tcp", "tcp")] {
        let (server, client) = (worker(transports), worker(transports));
        let knocks = Arc::new(Mutex::new(Vec::new()));
        let seen = knocks.clone();
        let handler = Arc::new(move |request| seen.lock().unwrap().push(request));
        let (_, address) = server.enter().listen("127.0.0.1:0".parse().unwrap(), handler).unwrap();
        let knock = |data: &[u8]| {
            let peer = client.enter().connect(address, data).unwrap();
            until(&[&server, &client], || !knocks.lock().unwrap().is_empty());
            (peer, knocks.lock().unwrap().pop().unwrap())
        };

        let (refused, request) = knock(b"");
        drop(request);
        assert_eq!(
            watch(&client, refused).wait(&[&client]).unwrap_err().kind(),
            ErrorKind::Rejected
        );

        let (to_server, request) = knock(b"hello");
        assert_eq!(request.private_data(), b"hello");
        let to_client = server.enter().accept(request).unwrap();
        deliver(&server, to_client, &client, 1, LONG);
        assert_eq!(
            client
                .enter()
                .path(to_server, 8, Default::default(), Default::default())
                .unwrap()
                .transport,
            used
        );
        let last = send(&client, to_server, 2, 8);
        close(&client, to_server).wait(&[&client]).unwrap();
        last.wait(&[&client]).unwrap();
        assert_eq!(
            watch(&server, to_client).wait(&[&server]).unwrap_err().kind(),
            ErrorKind::Closed
        );
        assert_eq!(
            receive(&server, Some(to_client), 2, 8).wait(&[&server]).unwrap(),
            pattern(2, 8)
        );
    }
}

#[test]
fn a_hang_up_that_crosses_a_goodbye_fails_the_receive_that_it_cuts_off() {
    let unserved = [("UCR_SERVICE_THREAD", "n")];
    let [a, b] = [(); 2].map(|()| context("tcp", &unserved).worker().unwrap());
    let (to_b, to_a) = (endpoint(&a, b.address()), endpoint(&b, a.address()));
    deliver(&a, to_b, &b, 1, 8);
    let cut_off = receive(&a, None, 2, LONG);
    a.enter().release(to_b, false);
    a.progress();
    let _cancelled = send(&b, to_a, 2, LONG);
    b.enter().release(to_a, true);
    assert_eq!(cut_off.wait(&[&a, &b]).unwrap_err().kind(), ErrorKind::PeerLost);
}
