//! Which of a team's ranks share a host.

use std::collections::HashMap;

use crate::collective::schedule::Peer;

pub struct Topology {
    /// Each rank's number in the job.
    peers: Vec<Peer>,
    rank: usize,
    /// Each host's ranks in order, and the hosts in the order of their first.
    hosts: Vec<Vec<usize>>,
    host: usize,
    /// The job's numbers for the ranks of this host.
    neighbours: Vec<Peer>,
}

impl Topology {
    /// `host_of` gives the same for those of the `peers` that can share memory.
    pub fn new(peers: Vec<Peer>, rank: usize, host_of: impl Fn(Peer) -> u32) -> Self {
        let (mut numbers, mut hosts) = (HashMap::new(), Vec::<Vec<usize>>::new());
        for (rank, &peer) in peers.iter().enumerate() {
            let number = *numbers.entry(host_of(peer)).or_insert(hosts.len());
            hosts.resize(numbers.len(), Vec::new());
            hosts[number].push(rank);
        }
        let host = numbers[&host_of(peers[rank])];
        let neighbours = hosts[host].iter().map(|&rank| peers[rank]).collect();
        Self { peers, rank, hosts, host, neighbours }
    }

    #[inline]
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub fn hosts(&self) -> &[Vec<usize>] {
        &self.hosts
    }

    pub fn host(&self) -> usize {
        self.host
    }

    pub fn neighbours(&self) -> &[Peer] {
        &self.neighbours
    }

    /// The number of `rank` among this host's, if it is one.
    fn member(&self, rank: usize) -> Option<usize> {
        self.hosts[self.host].binary_search(&rank).ok()
    }

    /// The member that deals with the other hosts. A `root` leads its own.
    pub fn leader(&self, root: usize) -> usize {
        self.member(root).unwrap_or(0)
    }

    pub fn own_member(&self) -> usize {
        self.member(self.rank).expect("a rank is on its own host")
    }
}
