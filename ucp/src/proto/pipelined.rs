//! Pipelined and staged: after the match the sender pushes the data through the channel in
//! fragments, so both ends copy at once. It works for any buffer, and is every message's last resort.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ucs::slab::Key;
use ucs::{MemoryKind, Result};
use uct::{Capabilities, Contention, Report, Sent};
use zerocopy::IntoBytes;

use super::{direct, rendezvous};
use crate::data::Source;
use crate::link::Link;
use crate::request::{Flags, Receiving, Requests, Sending, State, Transfer};
use crate::select::Protocol;
use crate::wire::{Class, Frame, Kind, PullFields, decode_memory, header, malformed};

/// Fragments pushed to one peer before the round moves on.
const BURST: usize = 16;
/// The most that is gathered or packed into one frame.
const GATHER: usize = 64 * 1024;
/// A message is cut into at least this many fragments, so that its two copies overlap, but into none
/// shorter than the second figure.
const STAGES: usize = 4;
const SHORTEST: usize = 8 * 1024;
/// A sender that has pushed nothing for this long is taken to be outside the library.
const SILENCE: Duration = Duration::from_micros(30);
/// How much of a message is taken over at a time, so that a sender that returns has some left.
const TAKE_OVER: usize = 256 * 1024;

/// What came of pushing one fragment.
enum Pushed {
    Fragment,
    Full,
    /// Other sends may still go.
    NotYet,
}

/// Both sides of one link.
#[derive(Default)]
pub struct Pipelined {
    /// Sends whose data was pulled, and whether one of them waited for a device in the last pump.
    pushes: VecDeque<Key>,
    is_stalled: bool,
    /// Sends that need their staging memory no more once the frame with that number has left.
    staged: VecDeque<(u64, Key)>,
    /// Receives that a mover could finish if the sender stalls.
    pulls: VecDeque<Key>,
    /// Since when the link's count of frames has stood at this.
    silent: Option<(u32, Instant)>,
}

impl Pipelined {
    pub fn has_pushes(&self) -> bool {
        !self.pushes.is_empty()
    }

    /// Whether a send has stopped because only the owner may pack its data.
    pub fn needs_owner(&self, link: &Link) -> bool {
        self.has_pushes() && !self.is_stalled && !link.is_full()
    }

    /// Whether it must be polled, for a device's copy or for a sender that may stall.
    pub fn is_busy(&self, link: &Link) -> bool {
        (self.is_stalled && !link.is_full()) || !self.pulls.is_empty()
    }

    /// Asks the sender to push the data of the matched receive `id`.
    pub fn pull(&mut self, link: &mut Link, requests: &mut Requests, id: Key, may_take_over: bool) {
        let transfer = &mut requests[id];
        transfer.receive(Receiving::ByChannel, transfer.len());
        let (memory, is_part) = (transfer.buffer().kind(), transfer.has(Flags::PART));
        // The sender must keep its buffer if we may read it, and must hear if our device fails.
        if !is_part && (may_take_over || memory != MemoryKind::Host) {
            transfer.mark(Flags::CONFIRM);
        }
        let fields = PullFields {
            id: id.to_bits(),
            len: transfer.len() as u64,
            confirm: transfer.has(Flags::CONFIRM).into(),
            is_part: is_part.into(),
            memory: memory as u8,
        };
        link.control(header(Kind::Pull, 0, 0, transfer.remote()), fields.as_bytes());
        if may_take_over {
            transfer.mark(Flags::MAY_TAKE_OVER);
            self.forget_finished_pulls(requests);
            self.pulls.push_back(id);
        }
    }

    fn forget_finished_pulls(&mut self, requests: &Requests) {
        let is_over = |id: &mut Key| {
            requests.get(*id).is_none_or(|it| it.is_over() || !it.has(Flags::MAY_TAKE_OVER))
        };
        while self.pulls.pop_front_if(is_over).is_some() {}
    }

    pub fn on_pull(
        &mut self,
        link: &mut Link,
        requests: &mut Requests,
        mut frame: Frame,
    ) -> Result<()> {
        let PullFields { id: remote, len, confirm, is_part, memory } = frame.body.read()?;
        let (id, transfer) =
            requests.named_by(link.connection(), frame.word).ok_or_else(malformed)?;
        let is_ready = matches!(transfer.state(), State::Sending(Sending::Offered(_)))
            && transfer.buffer().ready().is_ready();
        let lengths = u64::from(is_part != 0)..=(transfer.len() - transfer.done()) as u64;
        if !is_ready || !lengths.contains(&len) {
            return Err(malformed());
        }
        if is_part != 0 && transfer.done() == 0 && transfer.buffer().is_packed() {
            transfer.buffer().divide();
        }
        if is_part != 0 {
            transfer.mark(Flags::PART)
        } else {
            transfer.unmark(Flags::PART)
        }
        let to = decode_memory(memory)?;
        transfer.push(remote, len as usize, confirm != 0);
        self.push(link, transfer, id, to);
        Ok(())
    }

    /// Takes on the send `id`, which has been set to [push](Transfer::push) to memory of the kind `to`.
    pub fn push(&mut self, link: &mut Link, transfer: &mut Transfer, id: Key, to: MemoryKind) {
        let is_on_host = [transfer.buffer().kind(), to] == [MemoryKind::Host; 2];
        let protocol = if is_on_host { Protocol::Pipelined } else { Protocol::Staged };
        if !transfer.went_late() {
            link.tally().by_channel(
                protocol,
                transfer.end() - transfer.done(),
                transfer.buffer().kind(),
            );
        }
        self.pushes.push_back(id);
        link.touch();
    }

    /// Pushes fragments, oldest send first, and returns whether any went.
    pub fn run(&mut self, link: &mut Link, requests: &mut Requests) -> bool {
        let (mut index, mut fragments, is_owner) = (0, 0, requests.is_owner());
        self.is_stalled = false;
        while let Some(&id) = self.pushes.get(index)
            && fragments < BURST
            && !link.has_control_frames()
        {
            // The receiver may have ended the send early.
            let Some(State::Sending(Sending::Pushing { confirmed })) = requests.state(id) else {
                self.pushes.remove(index);
                continue;
            };
            let transfer = &mut requests[id];
            let pushed = match transfer.done() < transfer.end() {
                true => self.push_fragment(link, transfer, is_owner),
                false => Ok(Pushed::Fragment),
            };
            match pushed {
                Ok(Pushed::Full) => break,
                // The next device buffer would only compete for the same copy engine and memory.
                Ok(Pushed::NotYet) if self.is_stalled && index >= STAGES => break,
                Ok(Pushed::NotYet) => index += 1,
                Ok(Pushed::Fragment) if transfer.done() < transfer.end() => fragments += 1,
                ended => {
                    fragments += 1;
                    self.pushes.remove(index);
                    if transfer.buffer().kind() != MemoryKind::Host {
                        self.staged.push_back((link.frames().0, id));
                    }
                    match ended {
                        Ok(_) if transfer.has(Flags::PART) => {
                            transfer.offered(Class::Stream);
                            if transfer.has(Flags::ABORTED) {
                                rendezvous::withdraw(link, requests, id);
                            }
                        }
                        Ok(_) if confirmed => transfer.ask(0),
                        ended => requests.end(id, ended.map(drop)),
                    }
                }
            }
        }
        fragments > 0
    }

    fn push_fragment(
        &mut self,
        link: &mut Link,
        send: &mut Transfer,
        is_owner: bool,
    ) -> Result<Pushed> {
        let (frame, done, end) = (header(Kind::Data, 0, 0, send.remote()), send.done(), send.end());
        let longest = link.paths().channel.fragment;
        let stage = match link.has(Capabilities::KERNEL) {
            true => longest,
            // The channel holds two fragments for each peer, however little memory it has to spare.
            false if link.contention(end) == Contention::ManyPeers => SHORTEST.min(longest),
            false => (end / STAGES).next_multiple_of(4096).max(SHORTEST).min(longest),
        };
        let (sent, len) = match send.buffer().source(done, end, link.frames().1, is_owner)? {
            Source::Run(run) => {
                let sent = link.send(frame, &[], run.take(stage));
                if let Sent::Held(number) = sent {
                    send.buffer().lend(number);
                }
                (sent, run.len().min(stage))
            }
            Source::Gather => {
                // A packer writes whole elements, so a receive that ends inside one must not shrink its room.
                let room = stage.min(GATHER).min(send.len() - done);
                link.send_gathered(frame, send.buffer(), (done, room, end - done))?
            }
            waiting => {
                self.is_stalled |= matches!(waiting, Source::Busy);
                return Ok(Pushed::NotYet);
            }
        };
        match sent {
            Sent::Full => return Ok(Pushed::Full),
            Sent::Held(_) => send.mark(Flags::LENT),
            Sent::Left => {}
        }
        send.advance(len);
        Ok(Pushed::Fragment)
    }

    /// Gives back the staging memory of sends whose frames have left.
    pub fn shed(&mut self, link: &Link, requests: &mut Requests) {
        let (_, left) = link.frames();
        while let Some((_, id)) = self.staged.pop_front_if(|(number, _)| *number <= left) {
            if let Some(send) = requests.get_mut(id) {
                let done = send.done();
                send.buffer().shed(done, left);
            }
        }
    }

    /// Reads the tail of the oldest receive if its sender has stopped pushing, and returns whether it tried.
    pub fn take_over(&mut self, link: &mut Link, requests: &mut Requests, now: Instant) -> bool {
        self.forget_finished_pulls(requests);
        let Some(&id) = self.pulls.front() else { return false };
        self.silent.take_if(|(count, _)| *count != link.received());
        if now - self.silent.get_or_insert((link.received(), now)).1 < SILENCE {
            return false;
        }
        let transfer = &mut requests[id];
        let start = transfer.end().saturating_sub(TAKE_OVER).max(transfer.done());
        direct::fetch_part(link, transfer, id, start..transfer.end());
        if let Some((_, Report::Fetched(_, Ok(())))) = link.take_report() {
            transfer.taken_over(start);
            link.fill(requests, id, [][..].into(), 0);
        } else {
            // The sender's own pushes, or its failure, will end it.
            self.pulls.pop_front();
        }
        true
    }
}

pub fn on_data(link: &mut Link, requests: &mut Requests, frame: Frame) -> Result<()> {
    // If there is none, the receive took the rest for itself, and the sender has not heard yet.
    if let Some((id, transfer)) = requests.named_by(link.connection(), frame.word) {
        if transfer.state() != State::Receiving(Receiving::ByChannel) {
            return Err(malformed());
        }
        link.fill(requests, id, frame.body, frame.more);
    }
    Ok(())
}
