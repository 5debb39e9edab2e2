//! Every handle, let go of at each stage of its operation. The faults stage runs these under valgrind,
//! which sees a buffer that is freed too early or, if its handle was dropped, never.

use std::any::Any;
use std::sync::Arc;

use ucp::{ByteStream, Packed, Result, Rights, Update};

use crate::{Pair, pair, pairs, pattern};

const SIZES: [usize; 2] = [100, 300_000];

/// Lets go of a handle, one way or the other.
pub type Abandon = fn(Box<dyn Any + Send>);

/// Starts one of each operation on both sides, and gives up either side's after `rounds` of progress.
fn abandon_operations(pair: &Pair, len: usize, rounds: usize, abandon: Abandon) -> Result<()> {
    let Pair { alice, bob, to_bob, to_alice } = pair;
    let (inbox, memory) = (bob.inbox(1)?, bob.context().register(vec![0u64; len], Rights::all())?);
    let key = &memory.key();
    let signal = (key, 8 * (len - 1), Update::Add(1u64));
    let receives = Box::new((
        bob.receive(1, vec![0u8; len]).start(),
        to_alice.receive(2, Packed::new(Vec::new(), len)).start(),
        to_alice.read_full(vec![0u8; len]).start(),
        to_alice.watch().start(),
    ));
    let sends = Box::new((
        to_bob.send(1, pattern(len)).start(),
        to_bob.send_synchronous(2, pattern(len)).start(),
        to_bob.send(3, Packed::new(std::io::repeat(3), len)).start(),
        to_bob.send_active(1, b"header", pattern(len)).start(),
        to_bob.write(pattern(len)).start(),
        to_bob.put_with_signal(key, 0, pattern(len), signal).start(),
        to_bob.get(key, len, vec![0u8; len]).start(),
        to_bob.fetch(key, signal.1, signal.2).start(),
        to_bob.flush().start(),
    ));
    for _ in 0..rounds {
        alice.progress();
        bob.progress();
    }
    abandon(sends);
    abandon(receives);

    // What was abandoned still arrives whole.
    let call = inbox.next().wait()?;
    abandon(Box::new(call.data.into_vec()));
    let mut packed = bob.claim(3).wait()?.into_vec();
    while !packed.is_done() {
        alice.progress();
    }
    assert!(packed.wait()? == vec![3; len]);
    to_bob.flush().wait()?;
    assert!(to_bob.get(key, 0, vec![0u8; len]).start().wait()? == pattern(len));
    abandon(Box::new(memory));
    Ok(())
}

fn abandon_everything(abandon: Abandon) -> Result<()> {
    for transport in ["shm", "tcp"] {
        for (len, rounds) in SIZES.into_iter().flat_map(|len| [0, 1, 2, 4, 50].map(|it| (len, it)))
        {
            abandon_operations(&pair(transport), len, rounds, abandon)?;
        }
        let Pair { alice, bob, to_bob, to_alice } = pair(transport);
        let listener = bob.listen("127.0.0.1:0")?;
        let clients = [(); 3].map(|()| alice.connect(listener.address(), b"").unwrap());
        abandon(Box::new(bob.accept(listener.next().wait()?)?));
        abandon(Box::new(listener.next().wait()?));
        let unreceived = to_bob.send(1, pattern(SIZES[1])).start();
        let claimed = bob.claim(1).wait()?;
        let posted = bob.receive(2, vec![0u8; 8]).start();
        // Each handle keeps its worker, so they can go in any order.
        abandon(Box::new((alice, bob, ByteStream::new(to_alice), to_bob.close())));
        abandon(Box::new((posted, listener, clients, unreceived, claimed)));
    }
    Ok(())
}

#[test]
fn dropping_any_handle_at_any_point_is_harmless() -> Result<()> {
    abandon_everything(drop)
}

#[test]
fn forgetting_any_handle_at_any_point_is_harmless() -> Result<()> {
    abandon_everything(std::mem::forget)
}

#[test]
fn dropping_a_send_frees_its_buffer_when_it_ends_and_no_sooner() -> Result<()> {
    for Pair { alice, bob, to_bob, .. } in pairs() {
        let data = Arc::<[u8]>::from(pattern(SIZES[1]));
        drop(to_bob.send(1, data.clone()).start());
        drop(to_bob.send(2, data.clone()).start());
        let claimed = bob.claim(1).wait()?;
        assert_eq!(Arc::strong_count(&data), 3);
        assert!(claimed.into_vec().wait()? == *data);
        alice.wait_until(|| Arc::strong_count(&data) == 2);
        drop((alice, to_bob));
        assert_eq!(Arc::strong_count(&data), 1);
    }
    Ok(())
}

#[test]
fn dropping_an_unmatched_receive_leaves_the_message_for_the_next() -> Result<()> {
    let Pair { bob, to_bob, .. } = pair("shm");
    drop(bob.receive(1, vec![0u8; 4]).start());
    to_bob.send(1, "kept").wait()?;
    assert_eq!(bob.claim(1).wait()?.into_vec().wait()?, b"kept");
    Ok(())
}

/// A reader that breaks the packers' rule: it drops a handle on the worker that is running it.
struct Dropper(Option<Box<dyn Send>>);

impl std::io::Read for Dropper {
    fn read(&mut self, bytes: &mut [u8]) -> std::io::Result<usize> {
        self.0 = None;
        Ok(bytes.len())
    }
}

#[test]
fn a_handle_that_a_packer_drops_frees_no_buffer_that_is_in_use() -> Result<()> {
    let Pair { alice, bob, to_bob, to_alice } = pair("shm");
    let peer = alice.enter().endpoint(bob.address())?;
    // SAFETY: the data of a registration looks after its own memory.
    let keep_in_use = |data| _ = unsafe { alice.enter().send(peer, 3, data, true, || None) };
    let room = Arc::new(alice.context().allocate(8, ucp::MemoryKind::Host, Rights::empty())?);
    let data = Arc::<[u8]>::from(pattern(8));
    let memory = alice.context().register_read_only(data.clone())?;
    keep_in_use(memory.registration().data(0, 8)?);
    let owner = Arc::new(());
    let raw = alice.context().allocate_span(8, ucp::MemoryKind::Host, None, Rights::empty())?;
    // SAFETY: the memory is the registration's own.
    let adopted = unsafe { alice.context().adopt(raw, owner.clone()) };
    keep_in_use(adopted.registration().data(0, 8)?);
    let posted = alice.receive(1, room.clone()).start();
    for handle in [Box::new(posted) as Box<dyn Send>, Box::new(memory), Box::new(adopted)] {
        let failure = to_bob.send(2, Packed::new(Dropper(Some(handle)), 8)).wait().unwrap_err();
        assert!(failure.to_string().contains("panicked"), "{failure}");
    }
    assert_eq!(
        [Arc::strong_count(&room), Arc::strong_count(&data), Arc::strong_count(&owner)],
        [2; 3]
    );
    to_alice.send(1, "received").wait()?;
    alice.wait_until(|| Arc::strong_count(&room) == 1);
    Ok(())
}

#[test]
fn a_packers_error_that_panics_when_it_is_shown_unwinds_no_further() {
    #[derive(Debug)]
    struct Shy;
    impl std::error::Error for Shy {}
    impl std::fmt::Display for Shy {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            panic!("on purpose")
        }
    }
    impl std::io::Read for Shy {
        fn read(&mut self, _: &mut [u8]) -> std::io::Result<usize> {
            Err(std::io::Error::other(Self))
        }
    }
    let failure = pair("shm").to_bob.send(1, Packed::new(Shy, 8)).wait().unwrap_err();
    assert!(failure.to_string().contains("panicked"), "{failure}");
}
