//! Collectives in two levels: within each host, and among one leader from each.

use super::cost::Medium;
use super::flat::{Choose, Flat, pack, total};
use super::level::Level;
use super::topology::Topology;
use crate::collective::schedule::{Peer, Region, Schedule};

pub struct Hosts<'a> {
    topology: &'a Topology,
    local: Flat<'a>,
    /// The member that leads this host.
    leader: usize,
    leaders: Vec<Peer>,
    /// The root's host.
    root: usize,
    is_summed: bool,
}

impl<'a> Hosts<'a> {
    /// The `root` leads its host.
    pub fn new(
        topology: &'a Topology,
        root: usize,
        medium: Medium,
        unit: usize,
        is_summed: bool,
        choose: Choose<'a>,
    ) -> Self {
        let level = Level { peers: topology.neighbours(), me: topology.own_member(), medium, unit };
        let leader_of = |ranks: &Vec<usize>| ranks.binary_search(&root).map_or(ranks[0], |_| root);
        let leaders: Vec<_> = topology.hosts().iter().map(leader_of).collect();
        Self {
            topology,
            local: Flat { level, choose },
            leader: topology.leader(root),
            is_summed,
            root: leaders.iter().position(|&it| it == root).expect("the root is a rank"),
            leaders: leaders.into_iter().map(|rank| topology.peers()[rank]).collect(),
        }
    }

    /// The level of the leaders, if this rank is one.
    fn across(&self) -> Option<Flat<'_>> {
        let (peers, me) = (&self.leaders[..], self.topology.host());
        let level = Level { peers, me, medium: Medium::Network, ..self.local.level };
        (self.local.level.me == self.leader).then_some(Flat { level, choose: self.local.choose })
    }

    /// Each host's part of `all`, which has the `blocks` host by host.
    fn by_host(&self, all: Region, blocks: &[Region]) -> Vec<Region> {
        let len = |ranks: &Vec<usize>| ranks.iter().map(|&rank| blocks[rank].len).sum();
        all.divide(self.topology.hosts().iter().map(len))
    }

    fn sorted(&self, blocks: &[Region]) -> Vec<Region> {
        self.topology.hosts().iter().flatten().map(|&rank| blocks[rank]).collect()
    }

    /// Each neighbour's part of this host's `share` of the `blocks`.
    fn by_neighbour(&self, share: Region, blocks: &[Region]) -> Vec<Region> {
        share.divide(
            self.topology.hosts()[self.topology.host()].iter().map(|&rank| blocks[rank].len),
        )
    }

    /// Gives the leader the `sum` of this host's inputs.
    fn sum_up(&self, schedule: &mut Schedule, input: Region, sum: Region) {
        if !self.is_summed {
            self.local.reduce(schedule, self.leader, input, sum);
        } else if self.local.level.me == self.leader {
            schedule.copy(input, sum);
        }
    }

    /// With no data it is a barrier.
    pub fn all_reduce(&self, schedule: &mut Schedule, input: Region, output: Region) {
        self.sum_up(schedule, input, output);
        self.across().inspect(|leaders| leaders.all_reduce(schedule, output, output));
        self.local.broadcast(schedule, self.leader, output);
    }

    pub fn broadcast(&self, schedule: &mut Schedule, data: Region) {
        self.across().inspect(|leaders| leaders.broadcast(schedule, self.root, data));
        self.local.broadcast(schedule, self.leader, data);
    }

    pub fn reduce(&self, schedule: &mut Schedule, input: Region, output: Region) {
        let across = self.across();
        let is_relay = across.is_some() && self.topology.host() != self.root;
        let sum = if is_relay { schedule.scratch(input.len) } else { output };
        self.sum_up(schedule, input, sum);
        across.inspect(|leaders| leaders.reduce(schedule, self.root, sum, output));
    }

    pub fn reduce_scatter(&self, schedule: &mut Schedule, inputs: &[Region], output: Region) {
        let all = match self.is_summed && self.local.level.me != self.leader {
            true => schedule.scratch(total(inputs)),
            false => pack(schedule, &self.sorted(inputs)).0,
        };
        let shares = self.by_host(all, inputs);
        let share = shares[self.topology.host()];
        self.sum_up(schedule, all, all);
        self.across().inspect(|leaders| leaders.reduce_scatter(schedule, &shares, share));
        self.local.broadcast(schedule, self.leader, share);
        schedule.copy(self.by_neighbour(share, inputs)[self.local.level.me], output);
    }

    pub fn all_gather(&self, schedule: &mut Schedule, input: Region, outputs: &[Region]) {
        let (all, sorted) = (schedule.scratch(total(outputs)), self.sorted(outputs));
        let shares = self.by_host(all, outputs);
        let share = shares[self.topology.host()];
        self.local.all_gather(schedule, input, &self.by_neighbour(share, outputs));
        self.across().inspect(|leaders| leaders.all_gather(schedule, share, &shares));
        self.local.broadcast(schedule, self.leader, all);
        let parts = all.divide(sorted.iter().map(|it| it.len));
        parts.into_iter().zip(sorted).for_each(|(from, to)| schedule.copy(from, to));
    }
}
