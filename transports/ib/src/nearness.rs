//! The order in which rails are wanted, for the host's memory and for each GPU's.
//!
//! The nearest come first, but a port with no more than half the best rate comes after all faster ones. Equally good rails
//! are taken in turn: by the processes that share them, and by the GPUs.

use std::hash::BuildHasher;
use std::sync::{Arc, Mutex};

use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use ucs::lock;
use ucs::topology::{Distance, Location, Topology, Turn};
use uct::Port;

/// Rails by their numbers.
pub type Rails = SmallVec<[u8; 16]>;

/// Whether a port is slow, and how far it is.
type Grade = (bool, Distance);

/// Every rail, the best first.
pub struct Ranking {
    rails: Vec<(u8, Grade)>,
    /// A GPU is slow to reach from beyond its own switch, so only equally near rails share its transfers.
    keeps_to_the_nearest: bool,
}

impl Ranking {
    /// Those for which `is_usable` holds.
    pub fn all(&self, is_usable: impl Fn(u8) -> bool) -> Rails {
        self.rails.iter().map(|it| it.0).filter(|&rail| is_usable(rail)).collect()
    }

    /// The best of those that is not slow.
    pub fn first_fast(&self, is_usable: impl Fn(u8) -> bool) -> Option<u8> {
        self.rails.iter().find(|&&(rail, (is_slow, _))| !is_slow && is_usable(rail)).map(|it| it.0)
    }

    /// Whether `other` may share a transfer with the `first` that it has taken.
    pub fn goes_with(&self, first: u8, other: u8) -> bool {
        let grade = |rail| self.rails.iter().find(|it| it.0 == rail).map(|it| it.1);
        !self.keeps_to_the_nearest || grade(other) <= grade(first)
    }

    /// At `most` so many of those, for one transfer.
    pub fn best(&self, is_usable: impl Fn(u8) -> bool, most: usize) -> Rails {
        let all = self.all(is_usable);
        all.iter().copied().filter(|&rail| self.goes_with(all[0], rail)).take(most).collect()
    }
}

pub struct Nearness {
    ports: Vec<Port>,
    topology: Topology,
    host: Arc<Ranking>,
    /// By PCI address.
    gpus: Mutex<FxHashMap<String, Arc<Ranking>>>,
    _turn: Option<Turn>,
}

fn grade(ports: &[Port], distance: impl Fn(&Location) -> Distance) -> Vec<(u8, Grade)> {
    let best_rate = ports.iter().map(|port| port.rate).fold(0.0, f64::max);
    let grade = |port: &Port| {
        (2.0 * port.rate <= best_rate, port.location.as_ref().map_or(Distance::UNKNOWN, &distance))
    };
    let mut rails = Vec::from_iter((0..).zip(ports.iter().map(grade)));
    rails.sort_by_key(|rail| rail.1);
    rails
}

fn equals(rails: &[(u8, Grade)]) -> &[(u8, Grade)] {
    rails.chunk_by(|a, b| a.1 == b.1).next().unwrap_or_default()
}

fn rotate(mut rails: Vec<(u8, Grade)>, turn: usize) -> Vec<(u8, Grade)> {
    rails.chunk_by_mut(|a, b| a.1 == b.1).for_each(|equal| equal.rotate_left(turn % equal.len()));
    rails
}

impl Nearness {
    /// The `ports` are by rail. Those that are on no PCI bus keep that order.
    pub fn new(ports: Vec<Port>, topology: Topology) -> Self {
        let rails = grade(&ports, |to| topology.distance_from_processors(to));
        let nearest = equals(&rails).iter().map(|it| &ports[usize::from(it.0)]);
        let places = Vec::from_iter(nearest.filter_map(|it| Some(&it.location.as_ref()?.path)));
        let _turn = (places.len() > 1).then(|| Turn::take(FxBuildHasher.hash_one(places)));
        let rails = rotate(rails, _turn.as_ref().map_or(0, |turn| turn.number));
        let host = Arc::new(Ranking { rails, keeps_to_the_nearest: false });
        Self { ports, topology, host, gpus: Mutex::default(), _turn }
    }

    pub fn ports(&self) -> &[Port] {
        &self.ports
    }

    /// For the memory of the GPU with this PCI address. That of one which sysfs lacks is treated as the host's.
    pub fn ranking(&self, gpu: Option<&str>) -> Arc<Ranking> {
        let Some(address) = gpu else { return self.host.clone() };
        let mut known = lock(&self.gpus);
        known.get(address).cloned().unwrap_or_else(|| {
            let gpu = self.topology.device(address);
            let ranking = gpu.map_or_else(|| self.host.clone(), |gpu| self.rank_for(&gpu).into());
            known.entry(address.into()).or_insert(ranking).clone()
        })
    }

    fn rank_for(&self, gpu: &Location) -> Ranking {
        let graded = |gpu| grade(&self.ports, |to| self.topology.distance(gpu, to));
        let (rails, others) = (graded(gpu), self.topology.gpus());
        let shares_them = |other| equals(&graded(other)) == equals(&rails);
        let turn = others.iter().filter(|&other| other < gpu && shares_them(other)).count();
        Ranking { rails: rotate(rails, turn), keeps_to_the_nearest: true }
    }
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;
    use std::process::Command;

    use super::*;

    /// A tree of `test/rdma/tree`.
    struct Tree(PathBuf);

    impl Tree {
        fn new(name: &str) -> Self {
            let id = ucs::os::random_id().unwrap();
            let folder = std::env::temp_dir().join(format!("ucr-tree-{id:x}"));
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../test/rdma/tree");
            assert!(Command::new(script).arg(name).arg(&folder).status().unwrap().success());
            Self(folder)
        }

        /// For a process on `processor`, with the adapters that have these numbers and rates.
        fn nearness(&self, processor: usize, adapters: &[(usize, f64)]) -> Nearness {
            let port = |&(number, rate)| {
                let location =
                    Location::of(&self.0.join(format!("class/infiniband/rxe{number}/device")));
                Port { name: format!("rxe{number}"), location, guid: 0, rate }
            };
            let topology = Topology::read(&self.0, |it| it == processor);
            Nearness::new(adapters.iter().map(port).collect(), topology)
        }
    }

    impl Drop for Tree {
        fn drop(&mut self) {
            _ = std::fs::remove_dir_all(&self.0);
        }
    }

    fn all_eight() -> Vec<(usize, f64)> {
        (0..8).map(|number| (number, 400.0)).collect()
    }

    fn for_gpu(nearness: &Nearness, gpu: usize, most: usize) -> Vec<u8> {
        nearness.ranking(Some(&format!("0000:f{gpu}:00.0"))).best(|_| true, most).to_vec()
    }

    #[test]
    fn each_gpu_gets_the_adapter_on_its_own_switch_and_no_other() {
        let tree = Tree::new("eight-gpus");
        let nearness = tree.nearness(0, &all_eight());
        for most in [1, 2] {
            let chosen = Vec::from_iter((0..8).flat_map(|gpu| for_gpu(&nearness, gpu, most)));
            assert_eq!(chosen, [2, 0, 3, 1, 6, 4, 7, 5]);
        }
        let without_its_own = nearness.ranking(Some("0000:f0:00.0")).best(|rail| rail != 2, 8);
        assert_eq!(without_its_own[..], [0, 1, 3]);
    }

    #[test]
    fn gpus_take_equally_near_adapters_in_turn_and_pass_over_slow_ones() {
        let tree = Tree::new("eight-gpus");
        let nearness = tree.nearness(0, &[(0, 400.0), (1, 400.0), (2, 100.0)]);
        let chosen = Vec::from_iter((0..8).flat_map(|gpu| for_gpu(&nearness, gpu, 1)));
        assert_eq!(chosen, [0, 0, 1, 1, 0, 1, 0, 1]);
        let alone = [1, 2].map(|only| nearness.ranking(None).first_fast(|rail| rail == only));
        assert_eq!(alone, [Some(1), None]);
    }

    #[test]
    fn processes_take_the_adapters_of_their_socket_in_turn() {
        let tree = Tree::new("eight-gpus");
        let first = |it: &Nearness| it.ranking(None).best(|_| true, 1)[0];
        let mut ranks = Vec::from_iter((0..10).map(|rank| tree.nearness(rank % 2, &all_eight())));
        assert_eq!(Vec::from_iter(ranks.iter().map(first)), [0, 4, 1, 5, 2, 6, 3, 7, 0, 4]);
        ranks.remove(2);
        assert_eq!(first(&tree.nearness(0, &all_eight())), 1);
    }

    #[test]
    fn an_only_adapter_serves_both_sockets() {
        let tree = Tree::new("two-sockets");
        for processor in [0, 1] {
            let nearness = tree.nearness(processor, &[(0, 100.0)]);
            assert_eq!(nearness.ranking(None).best(|_| true, 2)[..], [0]);
            assert_eq!(for_gpu(&nearness, processor, 2), [0]);
            let (topology, adapter) = (&nearness.topology, &nearness.ports()[0].location);
            let distance = topology.distance_from_processors(adapter.as_ref().unwrap());
            assert_eq!(distance, Distance::Nodes([21, 10][processor]));
        }
    }
}
