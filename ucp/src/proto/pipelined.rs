//! Pipelined and staged: after the match the sender pushes the data through the channel in
//! fragments, so both ends copy at once. It works for any buffer, and is every message's last resort.

use std::task::Poll;

use ucs::slab::{Key, Slab};
use ucs::{MemoryKind, Result, Span};
use uct::Sent;
use zerocopy::IntoBytes;

use super::select::{Case, Lanes, Line, Protocol};
use crate::data::Source;
use crate::engine::peer::Link;
use crate::engine::request::{Flags, Rare, Request, State, Then};
use crate::engine::{Engine, PeerId};
use crate::wire::{Class, Kind, Parts, PullFields, decode_memory, header, malformed};

/// Fragments pushed to one peer before the round moves on.
const BURST: usize = 16;
/// The most that is gathered or packed into one frame.
const GATHER: usize = 64 * 1024;
/// A message is cut into at least this many fragments, so that its two copies overlap, but into none
/// shorter than the second figure.
const STAGES: usize = 4;
const SHORTEST: usize = 8 * 1024;

pub(super) fn line(protocol: Protocol, lanes: &Lanes<'_>, case: Case) -> Result<Line, String> {
    let devices = [case.from, case.to].iter().filter(|&&kind| kind != MemoryKind::Host).count();
    match (protocol, devices) {
        (Protocol::Staged, 0) => return Err("both buffers are in host memory".into()),
        (Protocol::Pipelined, 1..) => return Err("a buffer is in device memory".into()),
        _ => {}
    }
    let (channel, cost) = (lanes.channel, lanes.channel.cost);
    // A processor that is sending too must make its share of both copies.
    let sharing = if case.loaded { 2.0 } else { 1.0 };
    let staging = lanes.device.map_or(0.0, |device| device.cost.latency + device.cost.overhead);
    Ok(Line {
        transport: channel.name,
        fixed: 3.0 * (cost.latency + cost.overhead) + devices as f64 * staging,
        per_byte: sharing * (1.0 / cost.bandwidth + cost.overhead / channel.fragment as f64),
        below: usize::MAX,
        by_rule: false,
    })
}

/// What came of pushing one fragment.
enum Pushed {
    Fragment,
    Full,
    /// Other sends may still go.
    NotYet,
}

impl Link {
    pub fn forget_finished_pulls(&mut self, requests: &Slab<Request>) {
        while self.pulls.front().is_some_and(|&id| requests.get(id).is_none_or(Request::is_over)) {
            self.pulls.pop_front();
        }
    }

    fn push_fragment(&mut self, request: &mut Request, is_owner: bool) -> Result<Pushed> {
        let frame = header(Kind::Data, 0, 0, request.remote);
        let longest = self.paths.channel.fragment;
        let stage = if self.kernel {
            longest
        } else {
            (request.end / STAGES).next_multiple_of(4096).max(SHORTEST)
        };
        let fragment = stage.min(longest).min(request.end - request.done);
        // SAFETY: the buffer is the request's, which stays open until its frames have left and its
        // device is done. Reserved room is written before it is committed.
        let len = unsafe {
            match request.data.source(request.done, request.end, self.left, is_owner)? {
                Source::Run(run) => match self.send(frame, &[], run.take(fragment)) {
                    Sent::Full => return Ok(Pushed::Full),
                    Sent::Left => run.len.min(fragment),
                    Sent::Held(number) => {
                        request.flags |= Flags::LENT;
                        request.data.lend(number);
                        run.len.min(fragment)
                    }
                },
                Source::Gather => {
                    // A packer writes whole elements, so a receive that ends inside one must not
                    // shrink its room.
                    let room = stage.min(longest).min(GATHER).min(request.len - request.done);
                    let Some(room) = self.channel.reserve(room) else {
                        self.full = true;
                        return Ok(Pushed::Full);
                    };
                    let len =
                        request.data.gather(request.done, room)?.min(request.end - request.done);
                    let sent = self.channel.commit(frame, len);
                    request.flags.set(Flags::LENT, self.note(sent) != Sent::Left);
                    len
                }
                waiting => {
                    self.stalled |= matches!(waiting, Source::Busy);
                    return Ok(Pushed::NotYet);
                }
            }
        };
        request.done += len;
        Ok(Pushed::Fragment)
    }
}

impl Engine {
    /// Asks the sender to push the data of the matched receive `id`.
    pub fn pull(&mut self, peer: PeerId, id: Key, may_take_over: bool) {
        let request = &mut self.requests[id];
        (request.state, request.end) = (State::Receiving, request.len);
        // The sender must keep its buffer if we may read it, and must hear if our device fails.
        let is_part = request.flags.contains(Flags::PART);
        if !is_part && (may_take_over || request.data.kind() != MemoryKind::Host) {
            request.flags |= Flags::CONFIRM;
        }
        let confirm = request.flags.contains(Flags::CONFIRM).into();
        let (len, memory, remote) = (request.len as u64, request.data.kind() as u8, request.remote);
        let fields = PullFields { id: id.to_bits(), len, confirm, is_part: is_part.into(), memory };
        if let Some(link) = self.peers[peer.0].link.as_deref_mut().filter(|_| may_take_over) {
            link.forget_finished_pulls(&self.requests);
            link.pulls.push_back(id);
        }
        self.control(peer, header(Kind::Pull, 0, 0, remote), fields.as_bytes());
    }

    pub fn on_pull(&mut self, peer: PeerId, mut parts: Parts) -> Result<()> {
        let fields: PullFields = parts.body.read()?;
        let (id, request) = self.named_by(peer, parts.word).ok_or_else(malformed)?;
        let ready = matches!(request.state, State::Offered(_))
            && request.data.ready() == Poll::Ready(Ok(()));
        let lengths = u64::from(fields.is_part != 0)..=(request.len - request.done) as u64;
        if !ready || !lengths.contains(&{ fields.len }) {
            return Err(malformed());
        }
        match fields.is_part {
            0 => request.flags.remove(Flags::PART),
            _ => request.divide(),
        }
        let to = (fields.id, decode_memory(fields.memory)?);
        self.push(peer, id, to, fields.len as usize, fields.confirm != 0);
        Ok(())
    }

    /// Starts to push the next `len` bytes of the request `id` to the peer's request `remote`, which has memory `to`.
    pub fn push(
        &mut self,
        peer: PeerId,
        id: Key,
        (remote, to): (u64, MemoryKind),
        len: usize,
        confirmed: bool,
    ) {
        let request = &mut self.requests[id];
        (request.state, request.remote) = (State::Pushing { confirmed }, remote);
        request.end = request.done + len;
        let protocol = if [request.data.kind(), to] == [MemoryKind::Host; 2] {
            Protocol::Pipelined
        } else {
            Protocol::Staged
        };
        if let Some(link) = self.link(peer) {
            link.tally.channel(protocol).add(len);
            link.pushes.push_back(id);
            self.touch(peer);
        }
    }

    /// Pushes fragments, oldest send first, and returns whether any went.
    pub fn run_pushes(&mut self, peer: PeerId) -> bool {
        let (mut index, mut fragments) = (0, 0);
        while fragments < BURST
            && let Some(link) =
                self.peers[peer.0].link.as_deref_mut().filter(|link| link.control.is_empty())
            && let Some(&id) = link.pushes.get(index)
        {
            // The receiver may have ended the send early.
            let Some(request @ &mut Request { state: State::Pushing { confirmed }, .. }) =
                self.requests.get_mut(id)
            else {
                link.pushes.remove(index);
                continue;
            };
            let pushed = match request.done < request.end {
                true => link.push_fragment(request, self.is_owner),
                false => Ok(Pushed::Fragment),
            };
            match pushed {
                Ok(Pushed::Full) => break,
                // The next device buffer would only compete for the same copy engine and memory.
                Ok(Pushed::NotYet) if link.stalled && index >= STAGES => break,
                Ok(Pushed::NotYet) => index += 1,
                Ok(Pushed::Fragment) if request.done < request.end => fragments += 1,
                ended => {
                    fragments += 1;
                    link.pushes.remove(index);
                    if request.data.kind() != MemoryKind::Host {
                        link.staged.push_back((link.held, id));
                    }
                    match ended {
                        Ok(_) if request.flags.contains(Flags::PART) => {
                            request.state = State::Offered(Class::Stream);
                        }
                        Ok(_) if confirmed => request.state = State::Asked,
                        ended => self.finish_with(id, ended.map(drop)),
                    }
                }
            }
        }
        fragments > 0
    }

    pub fn on_data(&mut self, peer: PeerId, parts: Parts) -> Result<()> {
        match self.named_by(peer, parts.word) {
            Some((id, Request { state: State::Receiving, .. })) => {
                self.fill(peer, id, parts.body.span(), parts.more)
            }
            Some(_) => return Err(malformed()),
            // The receive took the rest for itself, and the sender has not heard yet.
            None => {}
        }
        Ok(())
    }

    /// Stores the next piece for the receive `id`. `more` bytes of the same frame follow.
    pub fn fill(&mut self, peer: PeerId, id: Key, piece: Span, more: usize) {
        let request = &mut self.requests[id];
        let wanted = request.len.min(request.end);
        // SAFETY: the piece is readable. The buffer is the request's, which stays open until it has
        // all that it expects or the channel is gone.
        unsafe {
            // An unpacker takes only whole elements. Frames hold those, but not pieces or a stream's parts.
            let is_part = |rare: &Rare| matches!(rare.then, Then::Stream { .. });
            let is_whole = more == 0 && !request.rare.as_deref().is_some_and(is_part);
            let may_unpack = self.is_owner && (is_whole || !request.data.has_elements());
            request.data.write(
                request.done,
                piece.take(wanted.saturating_sub(request.done)),
                may_unpack,
            );
            request.done += piece.len;
            if request.done >= request.end {
                return self.finish(id);
            }
            // A receive that may be taken over could complete while the channel still had the place.
            let link = self.peers[peer.0].link.as_deref_mut().filter(|link| link.pulls.is_empty());
            let len = more.min(wanted.saturating_sub(request.done));
            if let Some(link) = link.filter(|_| len > 0)
                && let Some(place) = request.data.landing(request.done, len)
            {
                link.channel.land(place);
            }
        }
    }
}
