//! What one worker's channels and movers share on each rail: completions and datagrams.

use std::sync::Arc;

use ucs::Settings;
use ucs::os::Poller;
use uct::Token;

use crate::datagram::{Datagrams, Timers};
use crate::network::PeerNetworks;
use crate::verbs::{Completions, Port};

pub struct Queues {
    /// By rail.
    rails: Vec<(Arc<Completions>, Arc<Datagrams>)>,
    networks: PeerNetworks,
    most_connected: usize,
}

impl Queues {
    /// The `poller` is to watch each rail's completions, under keys that count from `first_key`.
    pub fn new<'a>(
        ports: impl Iterator<Item = &'a Arc<Port>>,
        (poller, first_key): (&Arc<Poller>, u64),
        timers: &Arc<Timers<Datagrams>>,
        settings: &Settings,
    ) -> Self {
        let on_rail = |(key, port): (u64, &Arc<Port>)| {
            let completions = Completions::new(&port.device, Some((poller.clone(), key)));
            let datagrams = Datagrams::new((port, &completions), timers, settings);
            (completions, datagrams)
        };
        let rails = (first_key..).zip(ports).map(on_rail).collect();
        Self {
            rails,
            networks: PeerNetworks::default(),
            most_connected: settings.ib_most_connected.0,
        }
    }

    pub fn completions(&self, rail: u8) -> &Arc<Completions> {
        &self.rails[usize::from(rail)].0
    }

    pub fn datagrams(&self, rail: u8) -> &Arc<Datagrams> {
        &self.rails[usize::from(rail)].1
    }

    pub fn networks(&self) -> &PeerNetworks {
        &self.networks
    }

    /// Whether the worker may have another connected queue pair.
    pub fn may_connect(&self) -> bool {
        self.rails.iter().map(|it| it.0.connected()).sum::<usize>() < self.most_connected
    }

    /// Appends the tokens of the connections that have had news since the last call.
    #[inline]
    pub fn poll(&self, ready: &mut Vec<Token>) {
        for (completions, datagrams) in &self.rails {
            if completions.poll(ready) || datagrams.has_news() {
                datagrams.poll(ready);
            }
        }
    }

    /// Has the next news announced, and returns whether there is nothing to report until then.
    pub fn arm(&self) -> bool {
        self.rails.iter().all(|(completions, datagrams)| completions.arm() && !datagrams.has_news())
    }
}
