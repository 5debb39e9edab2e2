//! Moving a channel along: taking in packets, and sending what waits.

use std::mem;
use std::sync::Once;
use std::time::Instant;

use ucs::{Error, Result, Span, error, log};
use uct::Header;
use zerocopy::IntoBytes;

use super::RcChannel;
use super::packet::{Arrival, HEAD, HELLO, Head, PIGGYBACKED, Piggyback, RECOVERY, STATE, Storage};
use super::path::{Path, State};
use crate::datagram::News;
use crate::verbs::Completion;

fn malformed() -> Error {
    error!(Protocol, "the peer sent a packet that rc_verbs does not know")
}

impl RcChannel {
    /// Does everything that can be done now.
    #[inline]
    pub(super) fn drive(&mut self) {
        let by_socket = !self.settled || !self.has_rdma_path() || self.inbox.has_gap();
        if (by_socket || self.socket.has_news || self.socket.is_stalled()) && !self.socket.ended {
            self.read_socket();
        }
        self.poll_paths();
        if self.active.is_none() || self.datagrams.has_news() {
            self.poll_datagrams();
        }
        self.make_paths();
        if self.owes_state || self.left < self.credit.sent() || !self.backlog.is_empty() {
            self.pump();
        }
    }

    #[inline]
    fn has_rdma_path(&self) -> bool {
        self.active.is_some() || self.datagrams.is_proven()
    }

    #[inline(never)]
    fn poll_datagrams(&mut self) {
        let Some(News { packets, is_answered, failure }) = self.datagrams.poll() else { return };
        packets.into_iter().for_each(|packet| self.take_bytes(packet));
        match failure {
            Some(cause) => self.lose_datagrams(&cause),
            None if is_answered && !self.datagrams.is_proven() => self.on_datagrams_proven(),
            None => {}
        }
    }

    pub(super) fn take_bytes(&mut self, packet: Vec<u8>) {
        self.take(packet[..].into(), Storage::Heap { _bytes: packet });
    }

    #[inline(never)]
    fn read_socket(&mut self) {
        self.socket.has_news = false;
        self.socket.channel.notified();
        self.socket.flush();
        self.socket.send_waiting();
        let cause = loop {
            match self.socket.receive() {
                Ok(None) => return,
                Ok(Some(bytes)) => {
                    // A hang-up behind the data makes no edge of its own, and shows only in a further read.
                    self.socket.has_news = true;
                    self.take_bytes(bytes);
                }
                Err(cause) => break cause,
            }
        };
        self.socket.ended = true;
        if !self.socket.channel.went_silent() || !self.has_rdma_path() {
            return self.fail(cause);
        }
        log!(Warn, "the connection to {} goes on without its control socket: {cause}", self.peer);
        self.datagrams.extend_timeout();
        self.backlog.extend(self.socket.unconfirmed.drain(..).map(|(_, packet)| packet));
        self.owes_state = true;
        self.ask_every_path();
    }

    #[inline]
    pub(super) fn poll_paths(&mut self) {
        for rail in 0..self.paths.len() {
            let Some(path) = &mut self.paths[rail] else { continue };
            path.pair.poll(&mut self.completions);
            if !self.completions.is_empty() {
                let mut completions = mem::take(&mut self.completions);
                completions.drain(..).for_each(|completion| self.complete(rail, completion));
                self.completions = completions;
            }
            if !self.inbox.is_ready()
                && let Some(Err(cause)) = self.paths[rail].as_mut().map(Path::repost)
            {
                self.lose(rail, Some(cause));
            }
        }
    }

    #[inline]
    fn complete(&mut self, rail: usize, completion: Completion) {
        let Some(path) = &mut self.paths[rail] else { return };
        let storage = |number| Storage::Buffer { rail: rail as u8, number };
        match completion {
            Completion::Received { buffer, len, .. } => {
                let packet = path.receives.buffer(buffer).take(len);
                self.take(packet, storage(buffer));
            }
            Completion::Done(count) => {
                path.retire(count);
                if path.state == State::Probing {
                    path.state = State::Proven;
                    self.on_proven(rail);
                }
            }
            Completion::Failed { buffer, done, cause, .. } => {
                path.retire(done);
                self.lose(rail, Some(cause));
                buffer.into_iter().for_each(|buffer| self.free_storage(storage(buffer)));
            }
        }
    }

    /// Takes in a `packet` that `storage` holds.
    #[inline]
    fn take(&mut self, packet: Span, storage: Storage) {
        // SAFETY: the storage keeps the packet readable.
        let spent = match unsafe { packet.split::<Head>() } {
            _ if self.finished => Ok(Some(storage)),
            Some((head, payload)) => self.take_state(head).and_then(|()| {
                if head.kind >= STATE {
                    return self.take_control(head, payload, &storage).map(|()| Some(storage));
                }
                let header = Header { code: head.code, word: head.word };
                let mut frame = Arrival { header, payload, piggyback: None, storage };
                if head.kind == PIGGYBACKED {
                    let len = payload.len.saturating_sub(size_of::<Piggyback>());
                    // SAFETY: the storage keeps the packet readable.
                    let (piggyback, _) =
                        unsafe { payload.skip(len).split() }.ok_or_else(malformed)?;
                    (frame.payload, frame.piggyback) = (payload.take(len), Some(piggyback));
                }
                Ok(self
                    .inbox
                    .accept(head.sequence, self.credit.window(), frame)?
                    .map(|frame| frame.storage))
            }),
            None => Err(malformed()),
        };
        match spent {
            Ok(storage) => storage.into_iter().for_each(|storage| self.free_storage(storage)),
            Err(error) => self.fail(error),
        }
    }

    #[inline]
    fn take_state(&mut self, head: Head) -> Result<()> {
        let consumed = self.credit.on_head(head)?;
        while self.socket.unconfirmed.pop_front_if(|(number, _)| *number < consumed).is_some() {}
        Ok(())
    }

    /// Takes in the rest of a packet that holds no frame.
    fn take_control(&mut self, head: Head, payload: Span, storage: &Storage) -> Result<()> {
        // SAFETY: the storage keeps the packet readable.
        unsafe {
            match (head.kind, storage) {
                (STATE, _) => Ok(()),
                // A step may remove a path, and with it the buffers that are being gone through.
                (HELLO, Storage::Heap { .. }) if !self.is_paired => {
                    self.on_hello(&payload.to_vec())
                }
                (RECOVERY, Storage::Heap { .. }) => self.take_step(head, payload),
                _ => Err(malformed()),
            }
        }
    }

    pub(super) fn send_state_by_socket(&mut self) -> bool {
        let state = self.head(STATE, Header::default());
        self.socket.send(state.as_bytes())
    }

    /// Sends the state as a datagram, if those are proven.
    pub(super) fn send_state_by_datagram(&mut self) -> bool {
        if self.datagrams.is_proven() {
            let state = self.head(STATE, Header::default());
            self.datagrams.send(state.as_bytes().to_vec(), Instant::now());
        }
        self.datagrams.is_proven()
    }

    /// Breaks the channel. What has arrived is still handed up.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.active = None;
        self.backlog.clear();
    }

    #[inline]
    pub(super) fn free_storage(&mut self, storage: Storage) {
        if let Storage::Buffer { rail, number } = storage
            && let Some(path) = &mut self.paths[usize::from(rail)]
            && let Err(cause) = path.recycle(number)
        {
            self.lose(rail.into(), Some(cause));
        }
    }

    #[inline]
    pub(super) fn post(&mut self, rail: usize, signal: bool) {
        if let Some(Err(cause)) = self.paths[rail].as_mut().map(|path| path.post(signal)) {
            self.lose(rail, Some(cause));
        }
    }

    /// Sends the state in a signalled packet of `len` bytes, if the path has room.
    pub(super) fn send_state(&mut self, rail: usize, len: usize) -> bool {
        let head = self.head(STATE, Header::default());
        let Some(path) = self.paths[rail].as_mut().filter(|it| it.has_room()) else { return false };
        match path.reserve(len) {
            Ok(room) => {
                // SAFETY: the room holds `len` bytes. It may hold another connection's old data.
                unsafe {
                    room.address.write_bytes(0, len);
                    Span::from(head.as_bytes()).copy_to(room);
                }
                path.commit(len);
                self.post(rail, true);
            }
            Err(cause) => self.lose(rail, Some(cause)),
        }
        true
    }

    /// Sends the backlog and the state, as far as there is room.
    #[inline(never)]
    pub(super) fn pump(&mut self) {
        if self.failure.is_some() {
            return;
        }
        while let Some(packet) = self.backlog.pop_front() {
            if self.active.is_none() {
                let now = Instant::now();
                self.choose_path_kind(packet.len(), now);
                if self.datagrams.is_proven() {
                    self.fabric.counters.datagram_sends.add_quickly(1);
                    self.datagrams.send(packet, now);
                    continue;
                }
            }
            let path = self.active.and_then(|rail| self.paths[rail].as_mut());
            let room = path.map(|it| (it.has_room().then(|| it.reserve(packet.len())), it));
            if let Some((Some(Err(cause)), path)) = &room
                && !path.has_loans()
            {
                static WARNED: Once = Once::new();
                WARNED
                    .call_once(|| log!(Warn, "messages go over TCP for lack of buffers: {cause}"));
            }
            let is_taken = match room {
                Some((None, _)) => false,
                Some((Some(Err(_)), path)) if path.has_loans() => false,
                Some((Some(Ok(room)), path)) => {
                    // SAFETY: the room was reserved for it.
                    path.commit(unsafe { Span::from(&packet[..]).copy_to(room) });
                    true
                }
                _ if self.socket.send(&packet) => {
                    self.fabric.counters.socket_sends.add(1);
                    let number =
                        self.credit.frame_number(&packet).expect("the backlog holds frames");
                    self.socket.unconfirmed.push_back((number, packet));
                    continue;
                }
                _ => false,
            };
            if !is_taken {
                self.backlog.push_front(packet);
                break;
            }
        }
        (0..self.paths.len()).for_each(|rail| self.post(rail, false));
        if mem::take(&mut self.owes_state) {
            let is_told = match self.active {
                Some(rail) => self.send_state(rail, HEAD),
                None => self.send_state_by_datagram() || self.send_state_by_socket(),
            };
            self.owes_state |= !is_told;
        }
    }
}
