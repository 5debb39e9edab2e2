//! Many ranks in one thread, with real boards and messages in memory, which take turns in a random
//! order.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::task::Poll;

use rand::prelude::*;
use ucs::os::Mapping;
use ucs::{Result, Span, error};

use crate::collective::algorithm::{Medium, Topology};
use crate::collective::call::Call;
use crate::collective::engine::{Halt, Messages, Plans, Runner, WaitPolicy};
use crate::collective::schedule::Peer;
use crate::collective::shared::{Board, Lane, Obstacle};

/// How a transfer ended: whether the two ends agreed.
type Ending = Rc<Cell<Option<bool>>>;

struct Transfer {
    span: Span,
    signature: u64,
    ending: Ending,
    /// An eager send's copy of its data.
    _copy: Vec<u8>,
}

/// What one rank has put on the network.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub messages: usize,
    pub bytes: usize,
}

#[derive(Default)]
struct Network {
    /// The sends and the receives that wait, from one rank to another.
    queues: HashMap<(Peer, Peer), [VecDeque<Transfer>; 2]>,
}

struct Port {
    network: Rc<RefCell<Network>>,
    hosts: Rc<Vec<u32>>,
    me: Peer,
    /// Whether its sends end at once. Otherwise they wait for their receives.
    is_eager: bool,
    signature: u64,
    open: Vec<Ending>,
    traffic: Traffic,
}

impl Port {
    fn post(&mut self, pair: (Peer, Peer), side: usize, span: Span, copy: Vec<u8>) -> Ending {
        let (mut network, ending) = (self.network.borrow_mut(), Ending::default());
        let queues = network.queues.entry(pair).or_default();
        queues[side].push_back(Transfer {
            span,
            signature: self.signature,
            ending: ending.clone(),
            _copy: copy,
        });
        if queues.iter().all(|it| !it.is_empty()) {
            let [send, receive] = queues.each_mut().map(|it| it.pop_front().unwrap());
            // SAFETY: both ranks keep their memory until they see the ending.
            unsafe { send.span.copy_to(receive.span) };
            send.ending.set(Some(true));
            receive.ending.set(Some(
                (send.signature, send.span.len) == (receive.signature, receive.span.len),
            ));
        }
        ending
    }
}

impl Messages for Port {
    fn begin(&mut self, signature: u64, _: bool) {
        self.signature = signature;
    }

    unsafe fn send(&mut self, peer: Peer, from: Span) {
        if self.hosts[peer as usize] != self.hosts[self.me as usize] {
            self.traffic = Traffic {
                messages: self.traffic.messages + 1,
                bytes: self.traffic.bytes + from.len,
            };
        }
        // SAFETY: it is host memory.
        let copy = if self.is_eager { unsafe { from.to_vec() } } else { Vec::new() };
        let ending =
            self.post((self.me, peer), 0, if self.is_eager { copy[..].into() } else { from }, copy);
        self.open.extend((!self.is_eager).then_some(ending));
    }

    unsafe fn receive(&mut self, peer: Peer, into: Span) {
        let ending = self.post((peer, self.me), 1, into, Vec::new());
        self.open.push(ending);
    }

    fn poll(&mut self) -> Poll<Result<()>> {
        self.open.retain(|it| it.get() != Some(true));
        match self.open.iter().any(|it| it.get().is_some()) {
            true => Poll::Ready(Err(error!(InvalidUsage, "a message of another call"))),
            false if self.open.is_empty() => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }

    fn abandon(&mut self) -> Poll<()> {
        unreachable!("a world is not used after a failure")
    }
}

struct NoWait;

impl WaitPolicy for NoWait {
    fn again(&mut self, _: bool) -> bool {
        false
    }
}

/// What has become of a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Done,
    /// It has seen that another rank's call differs.
    Refused,
    Stuck,
}

pub struct World {
    ranks: Vec<(Runner, Port)>,
    _lanes: Vec<Mapping>,
}

impl World {
    /// Each rank is on its one of the `hosts`, which has a board with some number of `cores`, or
    /// has none.
    pub fn new(
        random: &mut StdRng,
        hosts: &[u32],
        cores: impl Fn(u32) -> Option<usize>,
        adjust: impl Fn(Plans) -> Plans,
    ) -> Self {
        let (network, shared_hosts) = (Rc::<RefCell<Network>>::default(), Rc::new(hosts.to_vec()));
        let lanes: Vec<_> = hosts.iter().map(|_| Mapping::private(Lane::LEN).unwrap()).collect();
        let base = random.random_range(0..2 * Lane::UNITS);
        let rank = |rank: usize| {
            let topology = Topology::new((0..hosts.len() as Peer).collect(), rank, |peer| {
                hosts[peer as usize]
            });
            // SAFETY: the world keeps the mappings.
            let lane = |&peer: &Peer| unsafe { Lane::new(lanes[peer as usize].span()) };
            let board = Board::new(
                topology.neighbours().iter().map(lane).collect(),
                topology.own_member(),
                base,
            );
            let mut runner = Runner::new(adjust(Plans::new(topology)));
            if let Some(cores) = cores(hosts[rank]).filter(|_| board.size() > 1) {
                runner.use_board(board, Medium::SharedMemory { cores });
            }
            let (network, hosts, (signature, open, traffic)) =
                (network.clone(), shared_hosts.clone(), Default::default());
            (
                runner,
                Port {
                    network,
                    hosts,
                    me: rank as Peer,
                    is_eager: random.random(),
                    signature,
                    open,
                    traffic,
                },
            )
        };
        Self { ranks: (0..hosts.len()).map(rank).collect(), _lanes: lanes }
    }

    /// Has each rank make its `calls` in turn, and shows `ended` each rank that has, with the ranks
    /// that have begun.
    pub fn run(
        &mut self,
        random: &mut StdRng,
        calls: &[Vec<Call>],
        mut ended: impl FnMut(usize, usize),
    ) -> Vec<Fate> {
        let size = self.ranks.len();
        let (mut fates, mut places, mut order) =
            (vec![Fate::Stuck; size], vec![(0, false); size], Vec::from_iter(0..size));
        let mut begun = vec![0; calls[0].len()];
        // One rank moves only when no other can, so that they run as far ahead of it as they may.
        let (slow, mut is_still) = (random.random_range(0..2 * size), false);
        loop {
            let mut has_moved = false;
            order.shuffle(random);
            for &rank in order.iter().filter(|&&rank| rank != slow || is_still) {
                let ((runner, port), (index, is_begun)) =
                    (&mut self.ranks[rank], &mut places[rank]);
                let Some(call) = calls[rank].get(*index).filter(|_| fates[rank] == Fate::Stuck)
                else {
                    continue;
                };
                let before = runner.checkpoint();
                if !std::mem::replace(is_begun, true) {
                    runner.begin(call, None, port).unwrap();
                    begun[*index] += 1;
                }
                // SAFETY: the test keeps the buffers.
                match unsafe { runner.advance(call, port, &mut NoWait) } {
                    Ok(_) => {
                        ended(*index, begun[*index]);
                        (*index, *is_begun, has_moved) = (*index + 1, false, true);
                        (*index == calls[rank].len()).then(|| fates[rank] = Fate::Done);
                    }
                    Err(Halt::Busy | Halt::Board(Obstacle::Behind(_))) => {
                        has_moved |= runner.checkpoint() != before
                    }
                    Err(_) => fates[rank] = Fate::Refused,
                }
            }
            if is_still && !has_moved {
                return fates;
            }
            is_still = !has_moved;
        }
    }

    /// The most that any rank has sent to other hosts since this was last asked.
    pub fn take_traffic(&mut self) -> Traffic {
        let all = self.ranks.iter_mut().map(|it| std::mem::take(&mut it.1.traffic));
        all.fold(Traffic::default(), |most, it| Traffic {
            messages: most.messages.max(it.messages),
            bytes: most.bytes.max(it.bytes),
        })
    }
}
