//! The two ends of a mover between processes, driven by hand inside one.
//!
//! A process cannot open its own classic IPC handles, so those are left to the tests under MPI.

use std::collections::HashMap;
use std::task::Waker;

use ucs::{Result, Settings};
use uct::{
    Action, Buffer, Exposure, Fetch, Mover, OneSided, Peer, Reach, Report, Sleep, TransferId,
    Transport,
};

use crate::eventually;

/// The end with the lower id, which copies in both directions on a shared GPU.
pub const LEADER: usize = 0;
pub const FOLLOWER: usize = 1;

pub struct Pair {
    pub ends: [Box<dyn Mover>; 2],
    /// What each end has reported, and the other has not been told.
    reports: [Vec<Report>; 2],
    pub outcomes: HashMap<TransferId, Result<()>>,
    last_id: TransferId,
}

impl Pair {
    pub fn new() -> Self {
        let open = |local_id, id| {
            let (reach, descriptors, process) = (Reach::Host, true, Some(std::process::id()));
            let peer = Peer {
                local_id,
                id,
                identity: Default::default(),
                reach,
                same_process: false,
                process,
                descriptors,
            };
            let transport = ucr_cuda::CudaIpc::new(&Settings::default()).unwrap();
            transport.interface().unwrap().mover(&peer, 0).unwrap()
        };
        let (reports, outcomes) = Default::default();
        Self { ends: [open(1, 2), open(2, 1)], reports, outcomes, last_id: 0 }
    }

    /// Offers `from` at `sender`, and starts to fetch it at the other end.
    pub fn start(&mut self, sender: usize, from: Buffer, to: Buffer) -> Result<TransferId> {
        self.last_id += 1;
        let (id, mut key) = (self.last_id, Vec::new());
        unsafe { self.ends[sender].offer(id, from, &mut key, &mut self.reports[sender]) }?;
        self.deliver(sender);
        let fetch = Fetch { id, offer: id, key: &key, offset: 0, to };
        unsafe { self.ends[1 - sender].fetch(fetch, &mut self.reports[1 - sender]) };
        Ok(id)
    }

    /// Starts a put or a get by the leader, on memory that the follower has exposed.
    pub fn access(&mut self, exposure: &dyn Exposure, action: Action, local: Buffer) -> TransferId {
        self.last_id += 1;
        let (id, mut key) = (self.last_id, Vec::new());
        self.ends[FOLLOWER].admit(exposure, &mut key, &mut self.reports[FOLLOWER]).unwrap();
        self.deliver(FOLLOWER);
        let access = OneSided { id, key: &key, offset: 0, action, local, signal: None };
        unsafe { self.ends[LEADER].access(access, &mut self.reports[LEADER]) };
        id
    }

    /// Lets `side` make progress, and keeps its notices back.
    pub fn progress(&mut self, side: usize) -> Sleep {
        let sleep = self.ends[side].progress(Waker::noop(), &mut self.reports[side]);
        for report in
            self.reports[side].extract_if(.., |report| !matches!(report, Report::Notice(..)))
        {
            let (id, outcome) = match report {
                Report::Fetched(id, outcome) => (id, outcome),
                Report::Declined(id, reason) => (id, Err(reason)),
                report => panic!("{report:?}"),
            };
            assert!(self.outcomes.insert(id, outcome).is_none(), "fetch {id} ended twice");
        }
        sleep
    }

    /// How many descriptors are among the notices that `side` keeps back.
    pub fn descriptors_from(&self, side: usize) -> usize {
        self.reports[side].iter().filter(|it| matches!(it, Report::Notice(_, Some(_)))).count()
    }

    /// Hands the notices of `side` to the other end.
    pub fn deliver(&mut self, side: usize) {
        for report in std::mem::take(&mut self.reports[side]) {
            let Report::Notice(bytes, descriptor) = report else { panic!("{report:?}") };
            self.ends[1 - side].notice(&bytes, descriptor, &mut self.reports[1 - side]).unwrap();
        }
    }

    pub fn step(&mut self) -> [Sleep; 2] {
        [LEADER, FOLLOWER].map(|side| {
            let sleep = self.progress(side);
            self.deliver(side);
            sleep
        })
    }

    pub fn finish(&mut self, id: TransferId) {
        let outcome = eventually("the fetch ends", || {
            self.step();
            self.outcomes.remove(&id)
        });
        outcome.unwrap();
    }

    pub fn pass(&mut self, sender: usize, from: Buffer, to: Buffer) {
        let id = self.start(sender, from, to).unwrap();
        self.finish(id);
        self.ends[sender].release(id);
    }
}
