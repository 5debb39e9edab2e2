//! A worker's interfaces: what its links share on each transport, and where they are opened from.

use std::sync::Arc;

use ucs::slab::Key;
use ucs::{Error, Result, error};
use uct::{Capabilities, Channel, Control, Interface, Mover, Reach, Token, Transport};

use crate::reactor::{Reactor, Source};
use crate::resources::Resources;
use crate::select::Paths;
use crate::wire::Profile;

/// What a link is made of: a channel, and those movers of its paths that opened.
pub struct Lanes {
    pub channel: Box<dyn Channel>,
    pub paths: Arc<Paths>,
    pub movers: Vec<Option<Box<dyn Mover>>>,
}

struct Opened {
    transport: &'static str,
    interface: Box<dyn Interface>,
    /// Whether it is polled in each round, and whether that has found anything since the last sweep.
    is_polled: bool,
    was_busy: bool,
}

#[derive(Default)]
pub struct Interfaces {
    all: Vec<Opened>,
    /// What the last poll reported and has not been taken, and whether that is being done.
    ready: Vec<Token>,
    is_polling: bool,
}

impl Interfaces {
    fn of(&mut self, transport: &dyn Transport, reactor: &Reactor) -> Result<&mut dyn Interface> {
        let name = transport.attributes().name;
        let index = self.all.iter().position(|it| it.transport == name).unwrap_or(self.all.len());
        if index == self.all.len() {
            let interface = transport.interface()?;
            if let Some(descriptor) = interface.descriptor() {
                let key = Key::from_bits(index as u64 + 1);
                reactor.watch(descriptor, (Source::Interface, key), false)?;
            }
            self.all.push(Opened { transport: name, interface, is_polled: false, was_busy: false });
        }
        Ok(&mut *self.all[index].interface)
    }

    /// Opens the transports that the worker `me` shares with the other end of `control`.
    pub fn open(
        &mut self,
        (connection, me): (Key, u64),
        (control, theirs): (Control, &Profile),
        resources: &Resources,
        reactor: &mut Reactor,
    ) -> Result<Lanes> {
        let (reach, process) = match &control {
            Control::Myself => (Reach::Worker, None),
            Control::Socket(socket) if socket.local_addr().is_ok_and(|it| it.is_unix()) => {
                (Reach::Host, socket.peer_process())
            }
            Control::Socket(_) => (Reach::Network, None),
        };
        let transport = resources.channel(reach, theirs).ok_or_else(|| {
            error!(Unreachable, "it has no transport in common with this process; check UCX_TLS")
        })?;
        let (attributes, token) = (*transport.attributes(), connection.to_bits());
        let peer = resources.describe_peer(me, theirs, &attributes, process);
        let (mut movers, mut described) = (Vec::new(), Vec::new());
        for transport in resources.movers(peer.reach, theirs) {
            let mover = self.of(&**transport, reactor).and_then(|it| it.mover(&peer, token));
            described.push((*transport.attributes(), mover.as_ref().err().map(Error::to_string)));
            movers.push(mover.ok());
        }
        let mut channel = self.of(&**transport, reactor)?.channel(control, token)?;
        channel.name_peer(theirs.identity);
        let paths = resources.paths(attributes, described);
        resources.report(&paths);
        for opened in self.all.iter_mut().filter(|it| it.interface.descriptor().is_some()) {
            opened.is_polled |= opened.transport == attributes.name || !opened.interface.arm();
        }
        if attributes.capabilities.contains(Capabilities::MULTIPLEXED) || self.are_polled() {
            reactor.attend_soon();
        }
        Ok(Lanes { channel, paths, movers })
    }

    /// The descriptor with this `key` has news.
    pub fn notified(&mut self, key: Key) {
        let opened = &mut self.all[key.slot() - 1];
        opened.interface.notified();
        (opened.is_polled, opened.was_busy) = (true, true);
    }

    pub fn are_polled(&self) -> bool {
        self.all.iter().any(|opened| opened.is_polled)
    }

    /// The next connection that may have work. The first call after `None` polls.
    pub fn next_ready(&mut self) -> Option<Token> {
        for opened in self.all.iter_mut().filter(|opened| opened.is_polled && !self.is_polling) {
            let before = self.ready.len();
            opened.interface.poll(&mut self.ready);
            opened.was_busy |= self.ready.len() > before;
        }
        self.is_polling = !self.ready.is_empty();
        self.ready.pop()
    }

    /// Stops polling those that have been quiet since the last sweep.
    pub fn sweep(&mut self) {
        for opened in self.all.iter_mut().filter(|opened| opened.is_polled) {
            opened.is_polled = std::mem::take(&mut opened.was_busy) || !opened.interface.arm();
        }
    }

    /// Prepares for a sleep. On `false` there is more to do first.
    pub fn arm(&mut self) -> bool {
        self.all.iter_mut().all(|opened| {
            let is_armed = opened.interface.arm();
            opened.is_polled |= !is_armed;
            is_armed
        })
    }
}
