//! One socket on its way through the handshake.

use std::io::ErrorKind::{BrokenPipe, ConnectionReset, Interrupted, WouldBlock};
use std::net::SocketAddr;

use ucs::os::Socket;
use ucs::slab::Key;
use ucs::{OsContext, Result, error};

use super::handshake::{Admission, Challenge, Hello, Knock, Proof, check_greeting};
use crate::reactor::{Reactor, Source};
use crate::wire::Profile;

pub struct Exchange {
    socket: Socket,
    /// What the next message will be.
    stage: Expecting,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The connection that it is meant to be, where that is known from the start.
    connection: Option<Key>,
    is_watched: bool,
}

#[derive(Clone, Copy)]
pub enum Expecting {
    Knock { listener: Key, from: Option<SocketAddr> },
    Admission,
    Hello,
    Challenge(Hello),
    Proof(Hello, Challenge),
    Verdict(Profile),
}

impl Expecting {
    fn len(&self) -> usize {
        match self {
            Self::Knock { .. } => size_of::<Knock>(),
            Self::Admission => size_of::<Admission>(),
            Self::Hello => size_of::<Hello>(),
            Self::Challenge(_) => size_of::<Challenge>(),
            Self::Proof(..) => size_of::<Proof>(),
            Self::Verdict(_) => 1,
        }
    }

    /// Whether the dialler has said all that the acceptor may need to accept it.
    pub fn has_proved(&self) -> bool {
        matches!(self, Self::Verdict(_) | Self::Challenge(Hello { callee: 1.., .. }))
    }

    pub fn is_dialling(&self) -> bool {
        matches!(self, Self::Admission | Self::Challenge(_) | Self::Verdict(_))
    }
}

impl Exchange {
    pub fn new(socket: Socket, stage: Expecting, output: Vec<u8>, connection: Option<Key>) -> Self {
        Self { socket, stage, input: Vec::new(), output, connection, is_watched: false }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn into_socket(self) -> Socket {
        self.socket
    }

    pub fn stage(&self) -> Expecting {
        self.stage
    }

    pub fn connection(&self) -> Option<Key> {
        self.connection
    }

    /// Has its news reported under `key`. A handshake that never has to wait is never watched.
    pub fn watch(&mut self, key: Key, reactor: &Reactor) -> Result<()> {
        if !self.is_watched {
            // A Unix socket would report room each time that its peer reads.
            let may_write = !(self.stage.has_proved() && self.output.is_empty());
            reactor.watch(&self.socket, (Source::Handshake, key), may_write)?;
            self.is_watched = true;
        }
        Ok(())
    }

    pub fn unwatch(&mut self, reactor: &Reactor) {
        if std::mem::take(&mut self.is_watched) {
            reactor.forget(&self.socket);
        }
    }

    /// Answers a message, and waits for that of the `next` stage.
    pub fn answer(&mut self, output: &[u8], next: Expecting) {
        (self.output, self.stage) = (output.to_vec(), next);
    }

    /// Writes what is waiting, and returns whether all of it has gone.
    pub fn flush(&mut self) -> Result<bool> {
        while !self.output.is_empty() {
            match self.socket.write(&self.output, None) {
                Ok(len) => _ = self.output.drain(..len),
                Err(error) => match error.kind() {
                    WouldBlock => return Ok(false),
                    // The other end may have said why it hung up.
                    BrokenPipe | ConnectionReset => self.output.clear(),
                    Interrupted => {}
                    _ => return Err(error).os("connect"),
                },
            }
        }
        Ok(true)
    }

    /// Writes what is waiting, and returns the next message once it is whole. It reads no further,
    /// as what follows a verdict is the channel's.
    pub fn step(&mut self) -> Result<Option<Vec<u8>>> {
        while self.flush()? {
            let has_greeting = !matches!(self.stage, Expecting::Proof(..) | Expecting::Verdict(_));
            self.input.first_chunk().filter(|_| has_greeting).map_or(Ok(()), check_greeting)?;
            let mut missing = vec![0; self.stage.len() - self.input.len()];
            if missing.is_empty() {
                return Ok(Some(std::mem::take(&mut self.input)));
            }
            match self.socket.read_bytes(&mut missing) {
                Ok(0) => return Err(error!(PeerLost, "it hung up during the handshake")),
                Ok(len) => self.input.extend(&missing[..len]),
                Err(error) => match error.kind() {
                    WouldBlock => break,
                    BrokenPipe | ConnectionReset | Interrupted => {}
                    _ => return Err(error).os("connect"),
                },
            }
        }
        Ok(None)
    }
}
