//! The core of an MPI: ranks, tags, communicators and wildcard receives. Each rank is a thread here.
//!
//! A UCR tag holds the communicator, the sender's rank in it and the program's tag. A wildcard is a
//! field that the mask leaves out.

use std::thread;

use ucp::{Address, Context, Endpoint, Result, Sink, Source, Tags, Worker};

struct Communicator {
    worker: Worker,
    id: u16,
    rank: u16,
    peers: Vec<Endpoint>,
}

fn pack(id: u16, rank: u16, tag: u32) -> u64 {
    u64::from(id) << 48 | u64::from(rank) << 32 | u64::from(tag)
}

impl Communicator {
    /// Endpoints open nothing until they are used, so every rank can have one to every other.
    fn world(worker: Worker, rank: u16, addresses: &[Address]) -> Result<Self> {
        let peers =
            addresses.iter().map(|address| worker.endpoint(address)).collect::<Result<_>>()?;
        Ok(Self { worker, id: 0, rank, peers })
    }

    fn send(&self, to: u16, tag: u32, data: impl Source) -> Result<()> {
        self.peers[usize::from(to)].send(pack(self.id, self.rank, tag), data).wait()
    }

    /// `None` takes any sender or any tag. Returns the message's own.
    fn receive(
        &self,
        from: Option<u16>,
        tag: Option<u32>,
        buffer: impl Sink,
    ) -> Result<(u16, u32)> {
        let wanted = Tags {
            tag: pack(self.id, from.unwrap_or(0), tag.unwrap_or(0)),
            mask: pack(!0, from.map_or(0, |_| !0), tag.map_or(0, |_| !0)),
        };
        let tag = self.worker.receive(wanted, buffer).wait()?.tag;
        Ok(((tag >> 32) as u16, tag as u32))
    }

    /// The communicator `id`, of the ranks that equal this one modulo `parts`.
    fn split(&self, id: u16, parts: u16) -> Self {
        let peers = self.peers.iter().skip((self.rank % parts).into()).step_by(parts.into());
        let (worker, rank) = (self.worker.clone(), self.rank / parts);
        Self { worker, id, rank, peers: peers.cloned().collect() }
    }

    fn sum(&self, value: u64) -> Result<u64> {
        let (mut total, size) = ([value], self.peers.len() as u16);
        if self.rank > 0 {
            self.send(0, 1, &total)?;
            self.receive(Some(0), None, &mut total)?;
            return Ok(total[0]);
        }
        for _ in 1..size {
            let mut part = [0u64];
            self.receive(None, Some(1), &mut part)?;
            total[0] += part[0];
        }
        (1..size).try_for_each(|rank| self.send(rank, 2, &total))?;
        Ok(total[0])
    }
}

fn main() -> Result<()> {
    let context = Context::new()?;
    let workers = (0..6).map(|_| context.worker()).collect::<Result<Vec<_>>>()?;
    let addresses = &Vec::from_iter(workers.iter().map(|worker| worker.address().clone()));
    let run = |rank: u16, worker| -> Result<()> {
        let world = Communicator::world(worker, rank, addresses)?;
        assert_eq!(world.split(1, 2).sum(rank.into())?, [2 + 4, 1 + 3 + 5][usize::from(rank % 2)]);
        assert_eq!(world.sum(rank.into())?, 15);
        Ok(())
    };
    thread::scope(|scope| {
        let ranks = (0..).zip(workers).map(|(rank, worker)| scope.spawn(move || run(rank, worker)));
        Vec::from_iter(ranks).into_iter().try_for_each(|it| it.join().expect("a rank panicked"))
    })?;
    println!("6 ranks summed within two communicators, and then together");
    Ok(())
}
