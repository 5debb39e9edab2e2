//! Everything on its way to one peer. Control frames go first, then the ordered queue, and pulled
//! data takes what room is left, so a long transfer never holds up a short message.

use ucs::Span;
use ucs::slab::Key;
use uct::{Header, Sent};

use super::peer::Link;
use super::request::{Flags, State};
use super::{Engine, PeerId};
use crate::rma::Access;
use crate::wire::Class;

/// With this much waiting, a caller that never progresses does some of that work as it submits.
const BACKLOG: usize = 256;

/// What a message is, beside its data.
pub struct Heading {
    pub class: Class,
    pub word: u64,
    pub prefix: Vec<u8>,
    /// Whether it may leave before the receiver has asked for it.
    pub eager: bool,
}

pub enum Job {
    Send(Key, Heading),
    Access(Key, Box<Access>),
    Flush(Key),
    Fence,
}

/// Whether the job at the head of the queue is done with. One that waits is tried again when its
/// link is next touched, or has room.
#[derive(PartialEq, Eq)]
pub enum Step {
    Done,
    Wait,
}

impl Link {
    /// Sends a frame, unless the channel is full.
    ///
    /// # Safety
    /// `payload` is readable until the frame has left.
    #[inline(always)]
    pub unsafe fn send(&mut self, header: Header, prefix: &[u8], payload: Span) -> Sent {
        // SAFETY: passed on to the caller.
        let sent = unsafe { self.channel.send(header, prefix, payload) };
        self.note(sent)
    }

    #[inline(always)]
    pub fn note(&mut self, sent: Sent) -> Sent {
        match sent {
            Sent::Left => {}
            Sent::Held(number) => self.held = number,
            Sent::Full => self.full = true,
        }
        sent
    }

    /// Sends a frame of bytes that are copied at once, behind any control frame that waits.
    pub fn send_copy(&mut self, header: Header, bytes: &[u8]) -> bool {
        // SAFETY: there is no payload to outlive the call.
        self.control.is_empty() && unsafe { self.send(header, bytes, Span::EMPTY) } != Sent::Full
    }

    /// Flushes what shortcuts have sent.
    #[inline]
    pub fn end_burst(&mut self) {
        if std::mem::take(&mut self.in_burst) {
            self.channel.flush();
        }
    }

    /// Whether nothing waits for the channel.
    pub fn is_drained(&self) -> bool {
        self.control.is_empty() && self.pushes.is_empty() && self.left >= self.held
    }
}

impl Engine {
    /// Sends a frame that needs no credit and no place in the order of messages.
    pub fn control(&mut self, peer: PeerId, header: Header, bytes: &[u8]) {
        let Some(link) = self.link(peer) else { return };
        if !link.send_copy(header, bytes) {
            link.control.push_back((header, bytes.to_vec()));
        }
        self.touch(peer);
    }

    /// Puts a job behind the live peer's others, and starts it if it can.
    pub fn submit(&mut self, id: PeerId, job: Job) {
        self.mark_unflushed(id);
        let peer = &mut self.peers[id.0];
        peer.queue.push_back(job);
        let Some(link) = &peer.link else { return self.connect(id) };
        let (first, backlog) = (peer.queue.len() == 1, peer.queue.len() + link.leaving.len());
        self.touch(id);
        if first {
            self.run_queue(id);
        }
        if backlog % BACKLOG == 0 {
            self.serve(id);
        }
    }

    #[inline]
    pub fn mark_unflushed(&mut self, id: PeerId) {
        if !std::mem::replace(&mut self.peers[id.0].unflushed, true) {
            self.unflushed.insert(id);
        }
    }

    /// Sends what can be sent, ends the burst, and returns whether anything moved.
    #[inline]
    pub fn pump(&mut self, id: PeerId) -> bool {
        self.repay(id);
        let peer = &mut self.peers[id.0];
        let Some(link) = peer.link.as_deref_mut() else { return false };
        (link.dirty, link.in_burst, link.full, link.stalled) = (false, false, false, false);
        if peer.queue.is_empty()
            && link.is_drained()
            && !link.wants_to_part
            && link.broken.is_none()
        {
            link.channel.flush();
            return false;
        }
        self.pump_backlog(id)
    }

    fn pump_backlog(&mut self, id: PeerId) -> bool {
        let Some(link) = self.link(id) else { return false };
        if let Some(error) = link.broken.take() {
            self.fail_peer(id, &error);
            return true;
        }
        let mut worked = false;
        while let Some((header, bytes)) = link.control.pop_front() {
            // SAFETY: there is no payload to outlive the call.
            if unsafe { link.send(header, &bytes, Span::EMPTY) } == Sent::Full {
                link.control.push_front((header, bytes));
                break;
            }
            worked = true;
        }
        worked |= self.run_queue(id);
        worked |= self.run_pushes(id);
        self.part_if_idle(id);
        let Some(link) = self.peers[id.0].link.as_deref_mut() else { return true };
        link.left = link.left.max(link.channel.flush());
        while let Some((_, send)) = link.staged.pop_front_if(|(number, _)| *number <= link.left) {
            self.requests.get_mut(send).into_iter().for_each(|it| it.data.shed(it.done, link.left));
        }
        link.full |= link.left < link.held;
        link.dirty |= link.full || !link.pushes.is_empty();
        while let Some(link) = self.link(id)
            && let Some(&(number, request)) = link.leaving.front()
            && number <= link.left
        {
            link.leaving.pop_front();
            self.requests[request].flags.remove(Flags::LENT);
            self.finish(request);
            worked = true;
        }
        worked
    }

    fn run_queue(&mut self, id: PeerId) -> bool {
        let mut worked = false;
        loop {
            let peer = &mut self.peers[id.0];
            // A mover's notices must not be overtaken by the offers that rely on them.
            let open =
                peer.link.as_ref().is_some_and(|link| !link.parting && link.control.is_empty());
            let Some(job) = open.then(|| peer.queue.pop_front()).flatten() else { return worked };
            let is_queued = |id| {
                self.requests.get(id).is_some_and(|request| matches!(request.state, State::Queued))
            };
            let step = match job {
                Job::Send(request, _) | Job::Access(request, _) | Job::Flush(request)
                    if !is_queued(request) =>
                {
                    Step::Done
                }
                Job::Send(request, ref heading) => self.run_send(id, request, heading),
                Job::Access(request, ref access) => self.run_access(id, request, access),
                Job::Flush(request) => self.run_flush(id, request),
                Job::Fence => self.run_fence(id),
            };
            if step == Step::Wait {
                self.peers[id.0].queue.push_front(job);
                return worked;
            }
            worked = true;
        }
    }
}
