//! The application's own transports, channels and packers, and raw calls.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucp::MemoryKind::Host;
use ucp::raw::{Data, Pack, Started};
use ucp::{Context, ErrorKind, Result, Settings, Span};
use ucr_tcp::Tcp;
use ucs::error;
use ucs::os::{Event, sleep_on};
use uct::{Attributes, Channel, Frame, Header, Interface, Sent, Transport};

use crate::{LONG, Pair, kind, pairs, pattern};

fn tcp() -> Tcp {
    Tcp::new(&Settings::default())
}

struct Renamed(Attributes, Tcp);

impl Transport for Renamed {
    fn attributes(&self) -> &Attributes {
        &self.0
    }

    fn interface(&self) -> Result<Box<dyn Interface>> {
        self.1.interface()
    }
}

#[test]
fn a_transport_of_the_applications_is_chosen_by_name_and_carries_messages() -> Result<()> {
    let mut settings = Settings::default();
    settings.set("UCX_TLS", "pigeon")?;
    settings.set("UCX_NET_DEVICES", "lo")?;
    let own = Renamed(Attributes { name: "pigeon", aliases: &[], ..*tcp().attributes() }, tcp());
    // SAFETY: it is the TCP transport.
    let context = unsafe { Context::with_transports(settings, vec![Arc::new(own)]) }?;
    let (alice, bob) = (context.worker()?, context.worker()?);
    let to_bob = alice.endpoint(bob.address())?;
    let send = to_bob.send(1, pattern(LONG)).start();
    assert!(bob.claim(1).wait()?.into_vec().wait()? == pattern(LONG));
    send.wait()?;
    assert_eq!(to_bob.path(LONG, Host, Host)?.transport, "pigeon");
    Ok(())
}

/// Breaks at the service thread's second look, which is the one inside its arming, and never rings.
struct Fickle(Event, usize);

impl Channel for Fickle {
    fn reserve(&mut self, _: usize) -> Option<Span> {
        None
    }

    unsafe fn commit(&mut self, _: Header, _: usize) -> Sent {
        unreachable!("it never has room")
    }

    fn flush(&mut self) -> u64 {
        0
    }

    fn receive(&mut self) -> Result<Option<Frame>> {
        self.1 += usize::from(std::thread::current().name() == Some("ucr-service"));
        if self.1 < 2 { Ok(None) } else { Err(error!(PeerLost, "it broke")) }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }

    fn arm(&mut self, _: bool) -> bool {
        true
    }
}

#[test]
fn what_the_service_thread_finds_as_it_arms_wakes_the_owner() -> Result<()> {
    let worker = crate::context("tcp").worker()?;
    let (descriptor, entered) = (worker.descriptor()?, worker.enter());
    // SAFETY: the channel hands out no memory.
    let peer =
        unsafe { entered.attach(1, Box::new(Fickle(Event::new()?, 0)), *tcp().attributes()) }?;
    while !entered.arm() {}
    drop(entered);
    let deadline = Instant::now() + Duration::from_secs(60);
    while worker.enter().failure(peer).is_none() {
        assert!(Instant::now() < deadline, "the service thread never came");
        std::thread::sleep(Duration::from_millis(20));
    }
    // The worker's last timers run out first, so that only a signal is left to see.
    std::thread::sleep(Duration::from_millis(300));
    assert!(sleep_on(&[descriptor], Some(Instant::now()))[0]);
    Ok(())
}

struct Truncating(usize);

impl Pack for Truncating {
    fn size(&self) -> usize {
        self.0
    }

    unsafe fn pack(&mut self, _: usize, _: Span) -> Result<usize> {
        Err(error!(Truncated, "the source ran dry"))
    }

    unsafe fn unpack(&mut self, _: usize, _: Span) -> Result<()> {
        unreachable!("it is only sent")
    }
}

#[test]
fn a_packer_that_reports_a_truncation_fails_the_receive() -> Result<()> {
    for Pair { alice, bob, .. } in pairs() {
        let peer = alice.enter().endpoint(bob.address())?;
        for len in [1024, LONG] {
            let data = Data::packed(Box::new(Truncating(len)));
            // SAFETY: the data has no memory.
            let _: Started = unsafe { alice.enter().send(peer, 1, data, false, || None) };
            let mut receive = bob.receive(1, vec![0u8; len]).start();
            while !receive.is_done() {
                alice.progress();
            }
            assert_eq!(kind(receive.wait()), ErrorKind::InvalidInput);
        }
    }
    Ok(())
}

#[test]
fn a_raw_read_takes_only_whole_units_whatever_its_buffer() -> Result<()> {
    let Pair { alice, bob, to_alice, .. } = crate::pair("shm");
    let to_bob = alice.endpoint(bob.address())?;
    (0..2).try_for_each(|_| to_bob.write(&[7u8; 12]).wait())?;
    to_bob.send(1, ()).wait()?;
    to_alice.receive(1, ()).wait()?;
    let (mut room, peer) = ([0u8; 10], bob.enter().endpoint(to_bob.worker().address())?);
    // SAFETY: the bytes are there, so the read is over at once.
    let read = unsafe {
        bob.enter().read_stream(peer, Data::host(room[..].as_mut().into()), 1, 4, || None)
    };
    assert!(matches!(read, Started::Done(outcome) if outcome.len == 8));
    Ok(())
}
