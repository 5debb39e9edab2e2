//! The plain socket over which the two ends agree on what to do, as lines of JSON.
//!
//! It does not go through UCR, so it still tells why the peer has stopped when UCR is what failed.

use std::cell::RefCell;
use std::fmt;
use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use socket2::Socket;
use ucs::{Error, OsContext, Result, error};

pub const PORT: &str = "13338";
const MAX_LINE: usize = 64 << 10;

/// Where a listener is. No host means every interface.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    host: Option<String>,
    port: u16,
}

impl Place {
    pub fn to_connect(text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        let is_bare = text.ends_with(']') || text.parse::<IpAddr>().is_ok();
        let (host, port) = text.rsplit_once(':').filter(|_| !is_bare).unwrap_or((text, PORT));
        let port = port.parse().map_err(|_| "the port must be a number up to 65535")?;
        match host.trim_matches(['[', ']']) {
            host if host.bytes().all(|it| it.is_ascii_digit()) => Err("expected HOST or HOST:PORT"),
            host => Ok(Self { host: Some(host.into()), port }),
        }
    }

    pub fn to_listen(text: &str) -> Result<Self, &'static str> {
        match text.trim().strip_prefix(':').unwrap_or(text.trim()) {
            port if port.bytes().all(|it| it.is_ascii_digit()) => {
                Ok(Self { host: None, ..Self::to_connect(&format!("any:{port}"))? })
            }
            _ => Self::to_connect(text),
        }
    }

    fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let Some(host) = &self.host else {
            return Ok(vec![([0u16; 8], self.port).into(), ([0u8; 4], self.port).into()]);
        };
        Ok((host.as_str(), self.port).to_socket_addrs().os(format_args!("find {host}"))?.collect())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Some(host) if host.contains(':') => write!(f, "[{host}]:{}", self.port),
            Some(host) => write!(f, "{host}:{}", self.port),
            None => write!(f, "port {}", self.port),
        }
    }
}

pub struct Control {
    socket: Socket,
    /// Whether to wait without limit, as for a parent whose output is being paged.
    is_patient: bool,
    input: RefCell<Vec<u8>>,
}

impl Control {
    pub fn new(socket: Socket, is_patient: bool) -> Result<Self> {
        socket.set_nonblocking(true).os("set up the control socket")?;
        Ok(Self { socket, is_patient, input: RefCell::default() })
    }

    fn over_network(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true).os("set up the control socket")?;
        Self::new(stream.into(), false)
    }

    /// Waits for one client, after announcing the address that was bound.
    pub fn accept(place: &Place, announce: impl FnOnce(SocketAddr)) -> Result<Self> {
        let listener =
            TcpListener::bind(&place.resolve()?[..]).os(format_args!("listen on {place}"))?;
        announce(listener.local_addr().os("find the listener's address")?);
        Self::over_network(listener.accept().os("accept a client")?.0)
    }

    pub fn connect(place: &Place, timeout: Duration) -> Result<Self> {
        let mut stream = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in place.resolve()? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, timeout));
        }
        Self::over_network(stream.map_err(|cause| {
            error!(
                Unreachable,
                "cannot connect to {place}: {cause}; start `ucr perf --listen` there"
            )
        })?)
    }

    pub fn send(&self, message: &Value) -> Result<()> {
        let written = (&self.socket).write_all(format!("{message}\n").as_bytes());
        written.or_else(|cause| self.check().and(Err(cause).os("write to the peer")))
    }

    /// Tells the peer why this end stops, unless the peer stopped first. Returns the first cause.
    pub fn give_up(&self, cause: Error) -> Error {
        let first = self.check().err().unwrap_or(cause);
        let _ = self.send(&json!({"error": first.to_string()}));
        first
    }

    /// Fails if the peer has given up or gone.
    pub fn check(&self) -> Result<()> {
        self.peek().map(drop)
    }

    /// The next message and its length, if it has arrived.
    fn peek(&self) -> Result<Option<(Value, usize)>> {
        let mut input = self.input.borrow_mut();
        let room = (MAX_LINE - input.len()) as u64;
        let read = (&self.socket).take(room).read_to_end(&mut input);
        let Some(end) = input.iter().position(|byte| *byte == b'\n') else {
            return match read {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
                _ if input.len() == MAX_LINE => Err(foreign()),
                _ => Err(error!(PeerLost, "the peer is gone: it was killed, or its host was lost")),
            };
        };
        let message: Value = serde_json::from_slice(&input[..end]).map_err(|_| foreign())?;
        match message["error"].as_str() {
            Some(cause) => Err(error!(PeerLost, "the peer failed: {}", printable(cause))),
            None => Ok(Some((message, end + 1))),
        }
    }

    pub fn receive(&self, timeout: Duration) -> Result<Value> {
        let deadline = (!self.is_patient).then(|| Instant::now() + timeout);
        loop {
            if let Some((message, len)) = self.peek()? {
                self.input.borrow_mut().drain(..len);
                return Ok(message);
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Err(silent(timeout));
            }
            ucs::os::sleep_on(&[self.socket.as_fd()], deadline);
        }
    }
}

/// A peer's text, without what a terminal would act on.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn bytes(value: &Value) -> Result<Vec<u8>> {
    serde_json::from_value(value.clone()).map_err(|_| foreign())
}

pub fn foreign() -> Error {
    error!(Protocol, "the peer is not `ucr perf` of version {}", env!("CARGO_PKG_VERSION"))
}

pub fn silent(timeout: Duration) -> Error {
    error!(TimedOut, "the peer has been silent for {timeout:?} (UCR_NETWORK_TIMEOUT)")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_are_read_as_people_type_them() {
        for (text, shown) in [
            ("node7", "node7:13338"),
            ("node7:99", "node7:99"),
            ("::1", "[::1]:13338"),
            ("[::1]", "[::1]:13338"),
            ("[::1]:99", "[::1]:99"),
            ("127.0.0.1", "127.0.0.1:13338"),
            ("99", "port 99"),
            (":99", "port 99"),
        ] {
            assert_eq!(Place::to_listen(text).unwrap().to_string(), shown);
        }
        for text in ["", "99", "node7:", "node7:65536"] {
            assert!(Place::to_connect(text).is_err(), "{text:?}");
        }
    }
}
