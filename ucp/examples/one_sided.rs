//! Writers each draw a place in a board with an atomic, fill it, and signal. The board's owner makes no
//! call to receive any of it.

use std::sync::atomic::Ordering::Acquire;
use std::thread;

use ucp::{Address, Context, MemoryKind, RemoteKey, Result, Rights, Update};

const WRITERS: usize = 4;
/// The board's layout: two counters, and then a line for each writer.
const TICKETS: usize = 0;
const FINISHED: usize = 8;
const LINES: usize = 16;
const LINE: usize = 32;

/// All that a writer needs is two strings of bytes, so it could as well be another process.
fn write(address: &[u8], key: &[u8], name: usize) -> Result<()> {
    let owner = Context::new()?.worker()?.endpoint(&Address::from_bytes(address)?)?;
    let key = RemoteKey::from_bytes(key)?;

    let ticket = owner.fetch(&key, TICKETS, Update::Add(1u64)).wait()? as usize;
    let line = format!("{:LINE$}", format!("writer {name} drew {ticket}"));
    let signal = (&key, FINISHED, Update::Add(1u64));
    owner.put_with_signal(&key, LINES + ticket * LINE, &line, signal).wait()?;
    owner.close().wait()
}

fn main() -> Result<()> {
    let context = Context::new()?;
    let worker = context.worker()?;
    let board = context.allocate(LINES + WRITERS * LINE, MemoryKind::Host, Rights::all())?;
    let (address, key) = (&worker.address().to_bytes(), &board.key().to_bytes());

    thread::scope(|scope| {
        let writers =
            Vec::from_iter((0..WRITERS).map(|it| scope.spawn(move || write(address, key, it))));
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked"))
    })?;

    assert_eq!(board.word::<u64>(FINISHED)?.load(Acquire), WRITERS as u64);
    for ticket in 0..WRITERS {
        let mut line = [0u8; LINE];
        board.read(LINES + ticket * LINE, &mut line)?;
        let line = String::from_utf8_lossy(line.trim_ascii_end());
        assert!(line.ends_with(&format!("drew {ticket}")));
        println!("{line}");
    }
    Ok(())
}
