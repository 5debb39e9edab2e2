//! Tagged messages, held to MPI's order. A tag's low bits are matched, and the rest name its message.

use ucp::ErrorKind;
use ucp::raw::{Match, Message, Probed};
use ucr_test::assert_same;

use crate::Traffic;
use crate::world::{Id, LONGEST, Route, WORKERS, World, pattern};

struct Send {
    id: Id,
    route: Route,
    tag: u64,
    len: usize,
    synchronous: bool,
}

/// A receive, or a claim. They are kept in the order in which they took their place.
struct Receive {
    /// A claim has none until its message is received.
    id: Option<Id>,
    claimed: Option<(Probed, Message)>,
    is_claim: bool,
    worker: usize,
    sender: Option<usize>,
    wanted: Match,
    room: usize,
}

impl Receive {
    fn accepts(&self, send: &Send) -> bool {
        send.route.1 == self.worker
            && self.sender.is_none_or(|sender| sender == send.route.0)
            && (send.tag ^ self.wanted.tag) & self.wanted.mask == 0
    }

    /// The index of the send that it is known to have matched.
    fn matched(&self, world: &World) -> Option<usize> {
        let record = self.id.map(|id| &world[id]).filter(|record| record.ended.is_some())?;
        ((record.operation.outcome().tag >> 8) as usize).checked_sub(1)
    }

    fn route(&self) -> Route {
        Route(self.worker, self.sender.unwrap_or(self.worker))
    }

    fn take_claimed(&mut self, world: &mut World) {
        let Some((probed, message)) = self.claimed.take() else { return };
        let room = world.room(self.room);
        let operation = world.endpoint(self.route()).receive_message(Some(probed), message, room);
        let what = format!("receive the claimed {:#x}", probed.tag);
        self.id = Some(world.record(self.route(), what, operation));
    }
}

#[derive(Default)]
pub struct Tagged {
    sends: Vec<Send>,
    receives: Vec<Receive>,
}

impl Tagged {
    fn send(&mut self, world: &mut World) {
        let (route, len, serial) = (world.route(), world.size(), self.sends.len());
        let (tag, synchronous) =
            ((serial as u64 + 1) << 8 | world.random.word() & 3, world.random.once_in(5));
        let (endpoint, buffer) = (world.endpoint(route), world.holding(&pattern(serial, len)));
        let operation = match synchronous {
            true => endpoint.send_synchronous(tag, buffer),
            false => endpoint.send(tag, buffer),
        };
        let id =
            world.record(route, format!("send {tag:#x}, synchronous {synchronous}"), operation);
        self.sends.push(Send { id, route, tag, len, synchronous });
    }

    fn receive(&mut self, world: &mut World, route: Route, named: bool, mask: u64, is_claim: bool) {
        let endpoint = world.endpoint(route);
        let wanted = Match { tag: world.random.word(), mask, peer: named.then_some(endpoint.peer) };
        let room = if world.random.once_in(4) { world.size() } else { LONGEST };
        let (worker, sender) = (route.0, named.then_some(route.1));
        let mut receive =
            Receive { id: None, claimed: None, is_claim, worker, sender, wanted, room };
        if is_claim {
            let probed = endpoint.enter().probe(wanted);
            receive.claimed = endpoint.enter().claim(wanted);
            assert_eq!(probed, receive.claimed.as_ref().map(|(probed, _)| *probed));
            let Some(probed) = probed else { return };
            assert_eq!(probed.len, self.sends[(probed.tag >> 8) as usize - 1].len);
        } else {
            let what = format!("receive {} under {mask} from {sender:?}", wanted.tag & mask);
            let operation = endpoint.receive(wanted, world.room(room));
            receive.id = Some(world.record(receive.route(), what, operation));
        }
        self.receives.push(receive);
    }

    /// For each send, the index of the receive that matched it.
    fn takers(&self, world: &World) -> Vec<Option<usize>> {
        let mut takers = vec![None; self.sends.len()];
        for (index, receive) in self.receives.iter().enumerate() {
            if let Some(serial) = receive.matched(world) {
                assert_eq!(takers[serial].replace(index), None, "a message was received twice");
            }
        }
        takers
    }

    fn check_delivery(&self, world: &World, receive: &Receive, serial: usize) {
        let (send, id) = (&self.sends[serial], receive.id.unwrap());
        let (sent, got) = (&world[send.id], &world[id]);
        let what = format!("{id:?}, which matched {:?}", send.id);
        assert!(receive.accepts(send) && got.operation.outcome().tag == send.tag, "{what}");
        assert!(!sent.was_cancelled() && !got.was_cancelled(), "{what}, but one was cancelled");
        if send.synchronous && sent.has_succeeded() {
            assert!(sent.ended > Some(got.started), "{what}, came after that had completed");
        }
        if got.operation.failure() == Some(ErrorKind::PeerLost) {
            return assert!(world.is_cut(send.route), "{what}, lost a live peer");
        }
        let source = world.endpoint(send.route).worker.address().id();
        assert_eq!(got.operation.outcome().source, source, "{what}");
        assert_eq!(got.operation.failure().is_some(), receive.room < send.len, "{what}");
        let bytes = pattern(serial, send.len);
        assert_same(&got.operation.received(), &bytes[..send.len.min(receive.room)], what);
    }
}

impl Traffic for Tagged {
    fn act(&mut self, world: &mut World) {
        let (route, named, mask) =
            (world.route(), world.random.once_in(3), world.choose(&[0, 1, 3, 3]));
        let recent = world.random.up_to(3);
        match world.random.up_to(15) {
            0..=6 => self.send(world),
            7..=11 => self.receive(world, route, named, mask, false),
            12 => self.receive(world, route, named, mask, true),
            13 => self.receives.iter_mut().for_each(|receive| receive.take_claimed(world)),
            14 => self.sends.iter().nth_back(recent).into_iter().for_each(|it| world.cancel(it.id)),
            _ => {
                let id = self.receives.iter().nth_back(recent).and_then(|receive| receive.id);
                id.into_iter().for_each(|id| world.cancel(id));
            }
        }
    }

    fn wind_down(&mut self, world: &mut World) -> bool {
        for worker in 0..WORKERS {
            self.receive(world, Route(worker, worker), false, 0, true);
        }
        self.receives.iter_mut().for_each(|receive| receive.take_claimed(world));
        let is_settled = |(send, taker): (&Send, Option<usize>)| {
            taker.is_some() || world.is_cut(send.route) || world[send.id].was_cancelled()
        };
        let is_done = self.sends.iter().zip(self.takers(world)).all(is_settled);
        for id in self.receives.iter().filter_map(|receive| receive.id).filter(|_| is_done) {
            if world[id].ended.is_none() {
                world.cancel(id);
            }
        }
        is_done
    }

    fn check(&self, world: &World) {
        let takers = self.takers(world);
        for (index, receive) in self.receives.iter().enumerate() {
            let id = receive.id.unwrap();
            let Some(serial) = receive.matched(world) else {
                assert!(!world[id].has_succeeded(), "{id:?} succeeded with no message");
                continue;
            };
            self.check_delivery(world, receive, serial);
            let send = &self.sends[serial];
            for (older, taker) in self.sends[..serial].iter().zip(&takers) {
                // A cancel may win at the receiver, and the answer then be lost with the wire.
                let withdrawn = world[older.id].cancel_asked && !world[older.id].has_succeeded();
                let was_there = older.route == send.route && receive.accepts(older) && !withdrawn;
                let was_taken = taker.is_some_and(|taker| taker < index);
                assert!(
                    was_taken || !was_there,
                    "in {id:?}, {:?} overtook {:?}",
                    send.id,
                    older.id
                );
            }
            for older in self.receives[..index].iter().filter(|it| !it.is_claim && it.accepts(send))
            {
                let waited = &world[older.id.unwrap()];
                let was_passed = waited.was_cancelled() && waited.ended > world[id].ended;
                assert!(!was_passed, "{id:?} took a message from {:?}", older.id);
            }
        }
    }
}
