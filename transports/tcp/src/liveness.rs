//! Noticing a network that has gone silent, without mistaking a stopped peer for one.
//!
//! While nothing is in flight, the kernel's keepalive does it. With data outstanding the kernel
//! would persist for a quarter of an hour, and `TCP_USER_TIMEOUT` would also end a connection whose
//! peer merely reads nothing, as under a debugger. The host of such a peer still answers every
//! probe, so a peer is lost only when its host was asked and did not answer.
//!
//! Before Linux 6.15 the probes of a closed window cannot be kept from backing off, so a failure
//! that begins after the window has long been closed is noticed up to two minutes later.

use std::io;
use std::time::{Duration, Instant};

use socket2::TcpKeepalive;
use ucs::os::Socket;

use crate::system;

const SECOND: Duration = Duration::from_secs(1);

pub struct Liveness {
    timeout: Duration,
    /// When the peer's host was first seen to owe the answer that it still owes.
    asked: Option<Instant>,
}

impl Liveness {
    /// Switches keepalive on. Its clock counts whole seconds, at most 32,767 of them, which bounds
    /// the timeout to between two seconds and half a day.
    pub fn start(socket: &Socket, timeout: Duration) -> io::Result<Self> {
        let timeout = timeout.clamp(2 * SECOND, 12 * 3600 * SECOND);
        let seconds = timeout.as_secs() as u32;
        let (idle, interval) = (seconds / 2, (seconds / 10).max(1));
        // The kernel's timers run late by up to an eighth.
        let probes = ((seconds * 7 / 8 - idle) / interval).max(1);
        let keepalive = TcpKeepalive::new().with_time(idle * SECOND);
        socket
            .set_tcp_keepalive(&keepalive.with_interval(interval * SECOND).with_retries(probes))?;
        // An older kernel refuses, with the effect described above.
        let _ = system::limit_backoff(socket, (seconds as i32 / 4).clamp(1, 120) * 1000);
        Ok(Self { timeout, asked: None })
    }

    /// Fails if the peer is lost. Otherwise it says when to check again, if data is outstanding.
    pub fn check(&mut self, socket: &Socket, now: Instant) -> io::Result<Option<Instant>> {
        if system::unacknowledged(socket)? == 0 {
            self.asked = None;
            return Ok(None);
        }
        let info = system::info(socket)?;
        let unanswered =
            info.tcpi_unacked > 0 && info.tcpi_last_data_sent <= info.tcpi_last_ack_recv;
        let silence = Duration::from_millis(info.tcpi_last_ack_recv.into());
        if self.is_lost(now, unanswered || info.tcpi_probes > 0, silence) {
            return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT));
        }
        Ok(Some(now + self.timeout / 16))
    }

    /// `silence` alone proves nothing: the question may have been put a moment ago.
    fn is_lost(&mut self, now: Instant, owes_answer: bool, silence: Duration) -> bool {
        let earlier = self.asked.filter(|&asked| now - asked <= silence);
        self.asked = owes_answer.then_some(earlier.unwrap_or(now));
        let waited = self.asked.map_or(Duration::ZERO, |asked| now - asked);
        silence >= self.timeout * 7 / 8 && waited >= (self.timeout / 2).max(SECOND)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a peer is given up, if `state` tells for each second whether its host
    /// owes an answer and when it last gave one.
    fn lost_at(state: impl Fn(u32) -> (bool, u32)) -> Option<u32> {
        let (mut liveness, start) =
            (Liveness { timeout: 30 * SECOND, asked: None }, Instant::now());
        (0..1000).find(|&second| {
            let (owes, answered) = state(second);
            liveness.is_lost(start + second * SECOND, owes, (second - answered) * SECOND)
        })
    }

    #[test]
    fn a_host_that_stops_answering_is_lost_within_the_timeout() {
        assert_eq!(lost_at(|second| (true, second.min(100))), Some(127));
    }

    #[test]
    fn a_stopped_peer_whose_host_answers_rare_probes_is_kept() {
        assert_eq!(lost_at(|second| (second % 120 == 119, second / 120 * 120)), None);
    }

    #[test]
    fn a_busy_connection_that_always_has_data_in_flight_is_kept() {
        assert_eq!(lost_at(|second| (true, second)), None);
    }
}
