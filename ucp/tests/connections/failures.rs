//! Peers that are not there, die, or stop.

use ucp::{Address, ErrorKind};

use crate::rig::*;

#[test]
fn a_foreign_or_garbled_address_names_the_cause() {
    let mut bytes = worker("all").address().to_bytes();
    let cause = |bytes: &[u8]| Address::from_bytes(bytes).unwrap_err().to_string();
    assert!(cause(&[0x40; 184]).contains("not a UCR worker address"));
    assert!(cause(&bytes[..20]).contains("cut short"));
    bytes[20] ^= 1;
    assert!(cause(&bytes).contains("garbled"));
    bytes[3] += 1;
    assert!(cause(&bytes).contains("version"));
}

#[test]
fn a_peer_that_is_not_there_is_unreachable() {
    for transports in ["shm", "tcp", "all"] {
        let (a, address) = (worker(transports), worker(transports).address().clone());
        let peer = endpoint(&a, &address);
        let error = send(&a, peer, 1, 8).wait(&[&a]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(
            error.to_string().contains(&format!("process {} on ", std::process::id())),
            "{error}"
        );
        assert_eq!(send(&a, peer, 1, 8).wait(&[]).unwrap_err(), error);
    }
}

#[test]
fn a_peer_that_never_answers_is_given_up_on() {
    for transports in TRANSPORTS {
        let (a, child) = (
            context(transports, &[("UCR_CONNECT_TIMEOUT", "200ms")]).worker().unwrap(),
            Child::start(transports),
        );
        child.stop();
        let error = send(&a, endpoint(&a, &child.address), 1, 8).wait(&[&a]).unwrap_err();
        assert!(
            error.to_string().contains("no answer")
                && error.to_string().contains("UCR_CONNECT_TIMEOUT"),
            "{error}"
        );
    }
}

#[test]
fn a_killed_peer_fails_its_requests_and_no_others() {
    for transports in TRANSPORTS {
        let (a, b, child) = (worker(transports), worker(transports), Child::start(transports));
        let (to_child, to_b) = (endpoint(&a, &child.address), endpoint(&a, b.address()));
        let doomed =
            [send(&a, to_child, 1, LONG), receive(&a, Some(to_child), 2, 8), watch(&a, to_child)];
        let (other, from_anyone) = (send(&a, to_b, 3, LONG), receive(&a, None, 4, 8));
        send(&a, to_child, 5, 8).wait(&[&a]).unwrap();
        let name = child.address.identity().to_string();
        assert!(name.starts_with("process ") && name != a.address().identity().to_string());
        drop(child);
        for op in doomed {
            let error = op.wait(&[&a]).unwrap_err();
            assert!(
                error.kind() == ErrorKind::PeerLost && error.to_string().contains(&name),
                "{error}"
            );
        }
        assert!(receive(&b, None, 3, LONG).wait(&[&a, &b]).unwrap() == pattern(3, LONG));
        other.wait(&[&a]).unwrap();
        assert!(!from_anyone.is_over());
        close(&a, to_child).wait(&[&a]).unwrap();
    }
}

#[test]
fn closing_needs_no_help_from_a_stopped_peer_and_owns_up_to_what_is_lost() {
    for transports in TRANSPORTS {
        let a = context(transports, &[("UCR_CLOSE_TIMEOUT", "200ms"), ("UCX_LOG_LEVEL", "fatal")])
            .worker()
            .unwrap();
        let children = [Child::start(transports), Child::start(transports)];
        let [idle, flooded] = children.each_ref().map(|child| {
            let peer = endpoint(&a, &child.address);
            send(&a, peer, 1, 8).wait(&[&a]).unwrap();
            child.stop();
            peer
        });
        close(&a, idle).wait(&[&a]).unwrap();
        (0..100).for_each(|_| _ = send(&a, flooded, 1, 8000));
        let last = send(&a, flooded, 1, 8000);
        let error = close(&a, flooded).wait(&[&a]).unwrap_err();
        assert!(
            error.kind() == ErrorKind::TimedOut && error.to_string().contains("UCR_CLOSE_TIMEOUT"),
            "{error}"
        );
        assert_eq!(last.wait(&[&a]).unwrap_err(), error);
    }
}

/// The receiver's rounds are so far apart that a sweep comes between any two.
#[test]
fn a_receiver_that_seldom_calls_still_finishes_for_a_sender_that_has_stopped() {
    let unserved = [("UCR_SERVICE_THREAD", "n")];
    let [a, b] = [(); 2].map(|()| context("shm,cma", &unserved).worker().unwrap());
    let peer = endpoint(&a, b.address());
    deliver(&a, peer, &b, 1, LONG);
    let sent = send(&a, peer, 2, LONG);
    a.progress();
    let received = receive(&b, None, 2, LONG);
    until(&[], || {
        std::thread::sleep(std::time::Duration::from_millis(110));
        // Arming has the round look at the clock.
        b.enter().arm();
        b.progress();
        received.is_over()
    });
    assert!(received.wait(&[]).unwrap() == pattern(2, LONG));
    sent.wait(&[&a]).unwrap();
}
