//! Active messages: each is handled once, in the order of its route, with its header and its data.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use ucp::Span;
use ucp::raw::{ActiveFlags, ActiveMessage, EndpointId, Handle, MAX_HEADER, Message, Payload};
use ucr_test::assert_same;

use crate::Traffic;
use crate::world::{Id, Route, WORKERS, World, pattern};

struct Send {
    id: Id,
    route: Route,
    header: Vec<u8>,
    len: usize,
    is_whole: bool,
    was_handled: bool,
}

/// Passes its worker's messages to the inbox. All but the first worker's borrow them where they can.
struct Forwarder {
    worker: usize,
    sender: Sender<(usize, ActiveMessage)>,
}

impl Handle for Forwarder {
    fn take(&self, message: ActiveMessage) {
        self.sender.send((self.worker, message)).unwrap();
    }

    fn borrows(&self) -> bool {
        self.worker > 0
    }

    fn borrow(&self, peer: EndpointId, flags: ActiveFlags, header: Span, data: Span) {
        // SAFETY: both are readable until this returns.
        let copy =
            |span: Span| unsafe { std::slice::from_raw_parts(span.address, span.len) }.to_vec();
        self.take(ActiveMessage {
            peer,
            flags,
            header: copy(header),
            payload: Payload::Here(copy(data)),
        });
    }
}

pub struct Active {
    sends: Vec<Send>,
    inbox: Receiver<(usize, ActiveMessage)>,
    /// The last message handled on each route.
    latest: BTreeMap<Route, usize>,
    offers: Vec<(usize, Message)>,
    receives: Vec<(usize, Id)>,
}

impl Active {
    /// Handler 1 takes its messages whole, and handler 0 does not.
    pub fn new(world: &World) -> Self {
        let (sender, inbox) = channel();
        for (worker, id) in (0..WORKERS).flat_map(|worker| [(worker, 0), (worker, 1)]) {
            let sender = sender.clone();
            let handler = Arc::new(Forwarder { worker, sender });
            world.endpoint(Route(worker, worker)).enter().set_handler(id, Some(handler), id == 1);
        }
        Self {
            sends: Vec::new(),
            inbox,
            latest: BTreeMap::new(),
            offers: Vec::new(),
            receives: Vec::new(),
        }
    }

    fn send(&mut self, world: &mut World) {
        let (route, len, serial) = (world.route(), world.size(), self.sends.len());
        let flags = ActiveFlags::from_bits_truncate(world.choose(&[0, 0, 0, 1, 2, 4, 6]));
        let (handler, padding) =
            (world.choose(&[0, 1]), world.choose(&[0, 0, 100, MAX_HEADER - 8]));
        let header = [&serial.to_le_bytes()[..], &pattern(!serial, padding)].concat();
        let buffer = world.holding(&pattern(serial, len));
        let operation = world.endpoint(route).send_active(handler, flags, &header, buffer);
        let id = world.record(route, format!("active message to {handler}, {flags:?}"), operation);
        let is_whole = handler == 1 || flags.contains(ActiveFlags::WHOLE);
        self.sends.push(Send { id, route, header, len, is_whole, was_handled: false });
    }

    fn answer_an_offer(&mut self, world: &mut World) {
        let Some((serial, message)) = self.offers.pop() else { return };
        let route = self.sends[serial].route.back();
        if world.random.once_in(4) {
            return world.endpoint(route).enter().discard(message);
        }
        let room = world.room(message.len());
        let operation = world.endpoint(route).receive_message(None, message, room);
        let what = format!("fetch the data of {:?}", self.sends[serial].id);
        self.receives.push((serial, world.record(route, what, operation)));
    }
}

impl Traffic for Active {
    fn act(&mut self, world: &mut World) {
        match world.random.up_to(7) {
            0 => self.sends.last().into_iter().for_each(|send| world.cancel(send.id)),
            1 | 2 => self.answer_an_offer(world),
            _ => self.send(world),
        }
    }

    fn observe(&mut self, world: &World) {
        for (worker, message) in self.inbox.try_iter() {
            let serial = usize::from_le_bytes(*message.header.first_chunk().unwrap());
            let send @ &mut Send { id, route, .. } = &mut self.sends[serial];
            send.was_handled = true;
            assert_eq!((worker, message.peer), (route.1, world.endpoint(route.back()).peer));
            assert!(self.latest.insert(route, serial) < Some(serial), "{id:?} is out of order");
            assert_same(&message.header, &send.header, format_args!("the header of {id:?}"));
            match message.payload {
                Payload::Here(bytes) => {
                    assert_same(&bytes, &pattern(serial, send.len), format_args!("{id:?}"));
                }
                Payload::Offered(offer) => {
                    assert!(!send.is_whole && offer.len() == send.len, "{id:?}");
                    self.offers.push((serial, offer));
                }
            }
        }
    }

    fn wind_down(&mut self, world: &mut World) -> bool {
        self.answer_an_offer(world);
        self.offers.is_empty()
            && self.sends.iter().all(|send| {
                send.was_handled || world.is_cut(send.route) || world[send.id].was_cancelled()
            })
    }

    fn check(&self, world: &World) {
        for Send { id, was_handled, .. } in &self.sends {
            assert!(
                !was_handled || !world[*id].was_cancelled(),
                "{id:?} was cancelled and handled"
            );
        }
        for &(serial, id) in self.receives.iter().filter(|&&(_, id)| world[id].has_succeeded()) {
            let wanted = pattern(serial, self.sends[serial].len);
            assert_same(&world[id].operation.received(), &wanted, format_args!("{id:?}"));
        }
    }
}
