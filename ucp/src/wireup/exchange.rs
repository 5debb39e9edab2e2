//! One socket on its way through the handshake.

use std::io::ErrorKind::{BrokenPipe, ConnectionReset, Interrupted, WouldBlock};
use std::net::SocketAddr;

use ucs::os::Socket;
use ucs::slab::Key;
use ucs::{OsContext, Result, error};

use super::handshake::{Admission, Challenge, Hello, Knock, Proof, check_greeting};
use crate::wire::Profile;

pub struct Exchange {
    socket: Socket,
    /// What the next message will be.
    stage: Stage,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The connection that it is meant to be, where that is known from the start.
    connection: Option<Key>,
}

#[derive(Clone, Copy)]
pub enum Stage {
    Knock { listener: Key, from: Option<SocketAddr> },
    Admission,
    Hello,
    Challenge(Hello),
    Proof(Hello, Challenge),
    Verdict(Profile),
}

impl Stage {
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

    pub fn is_dialling(&self) -> bool {
        matches!(self, Self::Admission | Self::Challenge(_) | Self::Verdict(_))
    }
}

impl Exchange {
    pub fn new(socket: Socket, stage: Stage, output: Vec<u8>, connection: Option<Key>) -> Self {
        Self { socket, stage, input: Vec::new(), output, connection }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn into_socket(self) -> Socket {
        self.socket
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn connection(&self) -> Option<Key> {
        self.connection
    }

    /// Answers a message, and waits for that of the `next` stage.
    pub fn answer(&mut self, output: &[u8], next: Stage) {
        (self.output, self.stage) = (output.to_vec(), next);
    }

    /// Writes what is waiting, and returns the next message once it is whole. It reads no further,
    /// as what follows a verdict is the channel's.
    pub fn step(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let has_greeting = !matches!(self.stage, Stage::Proof(..) | Stage::Verdict(_));
            self.input.first_chunk().filter(|_| has_greeting).map_or(Ok(()), check_greeting)?;
            let mut missing = vec![0; self.stage.len() - self.input.len()];
            let step = if !self.output.is_empty() {
                self.socket.write(&self.output, None).map(|len| _ = self.output.drain(..len))
            } else if missing.is_empty() {
                return Ok(Some(std::mem::take(&mut self.input)));
            } else {
                match self.socket.read_bytes(&mut missing) {
                    Ok(0) => return Err(error!(PeerLost, "it hung up during the handshake")),
                    read => read.map(|len| self.input.extend(&missing[..len])),
                }
            };
            match step {
                Err(error) if error.kind() == WouldBlock => return Ok(None),
                // The other end may have said why it hung up.
                Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                    self.output.clear()
                }
                Err(error) if error.kind() != Interrupted => return Err(error).os("connect"),
                _ => {}
            }
        }
    }
}
