//! A transport under test: what it has, and how its parts are connected.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use socket2::SockAddr;
use ucr_test::memory::{Options, Wire};
use ucs::os::Socket;
use ucs::{ErrorKind, MemoryKind};
use uct::{
    Attributes, Capabilities, Control, Device, Interface, Peer, Reach, Transport, WHOLE_FRAME,
};

use crate::eventually;
use crate::link::End;

crate::cases! {
    the_description_is_consistent:;
    what_is_not_promised_is_refused: Transport;
}

/// What a case may need.
#[derive(Clone, Copy)]
pub enum Need {
    Transport,
    Channel,
    Mover,
    /// The peer is another worker, which can go away.
    TwoEnds,
    /// There is a descriptor to sleep on, as every transport between two workers must have.
    Sleep,
    Descriptors,
    Immediate,
    Multiplexed,
}

enum Source {
    Transport(Arc<dyn Transport>),
    Memory(Options),
}

pub struct Subject {
    pub name: &'static str,
    pub attributes: Attributes,
    source: Source,
    host: IpAddr,
    /// A counter of the transport's that a new channel must raise, and by how much, before its case.
    warm_up: Option<(&'static str, u64)>,
    /// Whether its channels are trimmed while frames pass.
    pub is_trimmed_midway: bool,
    /// What allocates and copies its memory, where that is not the host's.
    pub device: Option<Arc<dyn Device>>,
}

impl Subject {
    pub fn new(name: &'static str, transport: impl Transport + 'static) -> Self {
        Self::shared(name, Arc::new(transport))
    }

    pub fn shared(name: &'static str, transport: Arc<dyn Transport>) -> Self {
        let attributes = *transport.attributes();
        let (device, source) = (transport.device(), Source::Transport(transport));
        Self {
            name,
            attributes,
            source,
            host: Ipv4Addr::LOCALHOST.into(),
            warm_up: None,
            is_trimmed_midway: false,
            device,
        }
    }

    pub fn memory(name: &'static str, options: Options) -> Self {
        let attributes = Wire::new(0, options).0.attributes();
        Self {
            name,
            attributes,
            source: Source::Memory(options),
            host: Ipv4Addr::LOCALHOST.into(),
            warm_up: None,
            is_trimmed_midway: false,
            device: None,
        }
    }

    pub fn with_device_of(self, transport: &dyn Transport) -> Self {
        Self { device: transport.device(), ..self }
    }

    pub fn over_ipv6(self) -> Self {
        Self { host: Ipv6Addr::LOCALHOST.into(), ..self }
    }

    /// For a transport whose channels start on the socket, so that short cases would never leave it.
    pub fn warmed_until(self, counter: &'static str, rises_by: u64) -> Self {
        Self { warm_up: Some((counter, rises_by)), ..self }
    }

    pub fn trimmed_midway(self) -> Self {
        Self { is_trimmed_midway: true, ..self }
    }

    pub fn has(&self, capability: Capabilities) -> bool {
        self.attributes.capabilities.contains(capability)
    }

    pub fn meets(&self, need: Need) -> bool {
        match need {
            Need::Transport => matches!(self.source, Source::Transport(_)),
            Need::Channel => self.has(Capabilities::CHANNEL),
            Need::Mover => self.has(Capabilities::MOVER),
            Need::TwoEnds => self.ends() == 2,
            Need::Sleep => self.meets(Need::Transport) && self.meets(Need::TwoEnds),
            Need::Descriptors => self.has(Capabilities::DESCRIPTORS),
            Need::Multiplexed => self.has(Capabilities::MULTIPLEXED),
            Need::Immediate => self.has(Capabilities::IMMEDIATE),
        }
    }

    /// Why this host cannot connect it, if it cannot.
    pub fn missing_network(&self) -> Option<String> {
        let refusal = self.host.is_ipv6().then(|| TcpListener::bind((self.host, 0)).err())??;
        Some(format!("this host has no IPv6 loopback address: {refusal}"))
    }

    pub fn ends(&self) -> usize {
        if self.attributes.reach == Reach::Worker { 1 } else { 2 }
    }

    pub fn transport(&self) -> &dyn Transport {
        match &self.source {
            Source::Transport(transport) => &**transport,
            Source::Memory(_) => panic!("{} is only a channel", self.name),
        }
    }

    /// The transport as a new worker has it.
    pub fn interface(&self) -> Box<dyn Interface> {
        self.transport().interface().unwrap()
    }

    /// One end of a channel, in a worker of its own.
    pub fn open(&self, control: Control) -> End {
        let mut interface = self.interface();
        End::new(self, interface.channel(control, 0).unwrap(), Some(interface))
    }

    pub fn ends_of_a_channel(&self) -> Vec<End> {
        if let Source::Memory(options) = self.source {
            return Wire::new(1, options).1.map(|channel| End::new(self, channel, None)).into();
        }
        let mut ends = Vec::from_iter(self.controls().into_iter().map(|it| self.open(it)));
        self.warm(&mut ends);
        ends
    }

    /// Brings the `ends` of a new channel to where they are meant to run.
    pub fn warm(&self, ends: &mut [End]) {
        let Some((counter, rise)) = self.warm_up else { return };
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _alone = ONE_AT_A_TIME.lock();
        let count = || self.transport().counters().iter().find(|it| it.0 == counter).unwrap().1;
        let goal = count() + rise;
        eventually("the channel is warm", || {
            ends.iter_mut().for_each(|end| assert_eq!(end.poll().unwrap(), None));
            (count() >= goal).then_some(())
        });
    }

    /// The ends of the kind of link that the transport's reach calls for.
    pub fn controls(&self) -> Vec<Control> {
        let address = match self.attributes.reach {
            Reach::Worker => return vec![Control::Myself],
            Reach::Host => {
                let name = u64::from_ne_bytes(ucs::os::random().unwrap());
                SockAddr::unix(format!("\0ucr-conformance-{name:x}")).unwrap()
            }
            Reach::Network => SocketAddr::new(self.host, 0).into(),
        };
        let listener = Socket::new(address.domain()).unwrap();
        listener.bind(&address).and_then(|()| listener.listen(1)).unwrap();
        let near = Socket::dial(&listener.local_addr().unwrap()).unwrap();
        let (far, _) = eventually("a connection comes", || listener.accept().ok());
        vec![Control::Socket(near), Control::Socket(far)]
    }

    /// How end `side` sees the other. Both live in this process.
    pub fn peer(&self, side: usize) -> Peer {
        let reach = self.attributes.reach.min(Reach::Host);
        let (local_id, id) = (side as u64 + 1, (self.ends() - side) as u64);
        let process = Some(std::process::id());
        let descriptors = self.attributes.reach == Reach::Host;
        Peer {
            local_id,
            id,
            identity: Default::default(),
            reach,
            same_process: true,
            process,
            descriptors,
        }
    }
}

fn the_description_is_consistent(subject: &Subject) {
    let Attributes { name, aliases, memory, cost, max_frame, fragment, .. } = subject.attributes;
    assert!(!name.is_empty() && !aliases.contains(&name) && !memory.is_empty());
    assert!(cost.latency >= 0.0 && cost.overhead >= 0.0 && cost.bandwidth > 0.0, "{cost:?}");
    if subject.has(Capabilities::CHANNEL) {
        assert!(max_frame >= WHOLE_FRAME && (1..=max_frame).contains(&fragment));
        assert!(memory.contains(&MemoryKind::Host));
    } else {
        assert!(!subject.has(Capabilities::DESCRIPTORS) && !subject.has(Capabilities::KERNEL));
    }
    assert!(subject.has(Capabilities::MOVER) || !subject.has(Capabilities::IMMEDIATE));
}

fn what_is_not_promised_is_refused(subject: &Subject) {
    let transport = subject.transport();
    assert_eq!(transport.device().is_some(), subject.has(Capabilities::DEVICE));
    if !subject.has(Capabilities::CHANNEL) && !subject.has(Capabilities::MOVER) {
        let refusal = transport.interface().err().map(|error| error.kind());
        return assert_eq!(refusal, Some(ErrorKind::Unsupported));
    }
    let mut interface = subject.interface();
    assert!(interface.descriptor().is_some() || !subject.has(Capabilities::MULTIPLEXED));
    let refusal = |capability| (!subject.has(capability)).then_some(ErrorKind::Unsupported);
    let mover = interface.mover(&subject.peer(0), 0);
    assert_eq!(mover.err().map(|error| error.kind()), refusal(Capabilities::MOVER));
    if !subject.has(Capabilities::CHANNEL) {
        let channel = interface.channel(subject.controls().remove(0), 0);
        assert_eq!(channel.err().map(|error| error.kind()), Some(ErrorKind::Unsupported));
    }
}
