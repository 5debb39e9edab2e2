//! Two threads, each with a worker, pass a number back and forth with blocking calls.

use std::thread;
use std::time::Instant;

use ucp::{Context, MemoryKind, Result};

const PING: u64 = 1;
const PONG: u64 = 2;
const ROUNDS: u32 = 10_000;

fn main() -> Result<()> {
    let context = Context::new()?;
    let (alice, bob) = (context.worker()?, context.worker()?);
    let (to_bob, to_alice) = (alice.endpoint(bob.address())?, bob.endpoint(alice.address())?);

    let answering = thread::spawn(move || -> Result<()> {
        let mut number = [0u32];
        for _ in 0..ROUNDS {
            to_alice.receive(PING, &mut number).wait()?;
            to_alice.send(PONG, &[number[0] + 1]).wait()?;
        }
        Ok(())
    });

    let (mut number, start) = ([0u32], Instant::now());
    for _ in 0..ROUNDS {
        to_bob.send(PING, &number).wait()?;
        to_bob.receive(PONG, &mut number).wait()?;
    }
    let each = start.elapsed() / ROUNDS;
    assert_eq!(number, [ROUNDS]);

    let path = to_bob.path(size_of_val(&number), MemoryKind::Host, MemoryKind::Host)?;
    println!("{ROUNDS} round trips over {}, {each:.1?} each", path.transport);
    answering.join().expect("the answering thread panicked")
}
