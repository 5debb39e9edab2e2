//! Meeting at a socket address: an all-gather among processes that share nothing but a secret.
//!
//! What they exchange holds their workers' secrets, and anyone may reach the port or be listening on it.
//! So both ways it is sealed under the job's secret, which itself never travels.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use ucp::{Context, Endpoint, Message, Worker};
use ucs::{ErrorKind, Launch, Result, error, log};

use crate::Group;
use crate::packing::{decode, encode, garbled, pack, unpack, unpack_exactly};
use crate::polling::spin;
use crate::roll_call::{missing, patience};

const SHORTEST_SECRET: usize = 16;
/// What a rank says in a connection request, for each rank, and one more for the rest.
const LONGEST_ANSWER: usize = (Group::MAX_SIZE + 1) * ucp::raw::MAX_PRIVATE_DATA;
const RETRY: Duration = Duration::from_millis(20);
const WHAT: &str = "the rendezvous";

/// This process's rank, and the number of ranks.
pub fn place(variable: impl Fn(&str) -> Option<String>) -> Result<(usize, usize)> {
    let is_set = |names: &&[&str; 2]| names.iter().all(|name| variable(name).is_some());
    let [rank, size] = Launch::VARIABLES.iter().find(is_set).ok_or_else(|| {
        error!(
            InvalidUsage,
            "start the job with torchrun, mpirun or srun, or set RANK and WORLD_SIZE"
        )
    })?;
    let number = |name: &str| {
        let text = variable(name).unwrap_or_default();
        text.trim().parse().map_err(|_| error!(InvalidInput, "{name}={text:?} is not a number"))
    };
    Ok((number(rank)?, number(size)?))
}

/// Encrypts with a keyed hash's output, and then authenticates under a second key.
struct Seal {
    cipher: [u8; 32],
    proof: [u8; 32],
}

type Nonce = [u8; 24];

impl Seal {
    fn new(secret: &[u8]) -> Self {
        let key = |purpose| blake3::derive_key(purpose, secret);
        Self { cipher: key("UCR rendezvous cipher"), proof: key("UCR rendezvous proof") }
    }

    fn mask(&self, nonce: &Nonce, bytes: &[u8]) -> Vec<u8> {
        let mut mask = vec![0; bytes.len()];
        blake3::Hasher::new_keyed(&self.cipher).update(nonce).finalize_xof().fill(&mut mask);
        mask.iter().zip(bytes).map(|(mask, byte)| mask ^ byte).collect()
    }

    fn close(&self, text: &[u8]) -> Result<Vec<u8>> {
        let nonce: Nonce = ucs::os::random()?;
        let body = [&nonce, &self.mask(&nonce, text)[..]].concat();
        Ok([blake3::keyed_hash(&self.proof, &body).as_bytes(), &body[..]].concat())
    }

    fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (proof, body) = sealed.split_first_chunk::<32>()?;
        let (nonce, text) = body.split_first_chunk()?;
        // Comparing hashes takes constant time.
        (blake3::keyed_hash(&self.proof, body) == *proof).then(|| self.mask(nonce, text))
    }
}

/// Every rank's `own` bytes, in order.
pub fn gather(
    context: &Context,
    rank: usize,
    size: usize,
    address: &str,
    secret: &[u8],
    own: &[u8],
) -> Result<Vec<Vec<u8>>> {
    if secret.len() < SHORTEST_SECRET {
        let remedy = "make one with `openssl rand -hex 16`";
        return Err(error!(
            InvalidInput,
            "a job's secret has at least {SHORTEST_SECRET} bytes; {remedy}"
        ));
    }
    // Whoever is let in here can reach this worker alone, and it ends with the rendezvous.
    let meeting = Meeting {
        worker: context.worker()?,
        seal: Seal::new(secret),
        timeout: context.settings().group_timeout,
        address,
        size,
    };
    let all = if rank == 0 { meeting.host(own) } else { meeting.attend(rank, own) }?;
    let all = unpack(decode(&all)?)?;
    // Our own bytes are new, so an answer that has them is not one replayed from an earlier job.
    match all.get(rank) == Some(&own) {
        true => Ok(all.into_iter().map(Vec::from).collect()),
        false => Err(garbled()),
    }
}

/// The data of a `message`, unless that takes longer than `timeout`, as it does if its sender stops.
fn take(message: Message, from: &Endpoint, timeout: Duration) -> Result<Vec<u8>> {
    let mut request = message.into_vec();
    match spin(from.worker(), timeout, || request.is_done()) {
        true => Ok(request.wait()?),
        false => Err(error!(TimedOut, "its message did not arrive whole within {timeout:?}")),
    }
}

struct Meeting<'a> {
    worker: Worker,
    seal: Seal,
    timeout: Duration,
    address: &'a str,
    size: usize,
}

impl Meeting<'_> {
    /// A host's own name often stands for loopback there alone, so a name is served on all interfaces.
    fn listening_address(&self) -> Result<SocketAddr> {
        let resolved =
            self.address.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
        let resolved = resolved.ok_or_else(|| {
            error!(InvalidAddress, "{:?} is not a known host and a port", self.address)
        })?;
        if self.address.parse::<SocketAddr>().is_ok() || self.address.starts_with("localhost:") {
            return Ok(resolved);
        }
        let any: IpAddr = if resolved.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        Ok((any, resolved.port()).into())
    }

    fn host(&self, own: &[u8]) -> Result<Vec<u8>> {
        let mut guests = Vec::new();
        let verdict = encode(self.admit(own, &mut guests).as_deref());
        let sealed: std::sync::Arc<[u8]> = self.seal.close(&verdict)?.into();
        let send = |guest: &Endpoint| guest.send(0, sealed.clone()).timeout(self.timeout).start();
        // A guest that has gone is missed in the group's first step.
        guests.iter().map(send).collect::<Vec<_>>().into_iter().for_each(|send| _ = send.wait());
        Ok(verdict)
    }

    /// Waits for as many guests as there should be, so that all of them hear of a mistake.
    fn admit(&self, own: &[u8], guests: &mut Vec<Endpoint>) -> Result<Vec<u8>> {
        let (listener, start) = (self.worker.listen(self.listening_address()?)?, Instant::now());
        let (mut all, mut mistake) = (vec![None; self.size], None);
        all[0] = Some(own.to_vec());
        while guests.len() + 1 < self.size {
            let Ok(request) =
                listener.next().wait_for(self.timeout.saturating_sub(start.elapsed()))
            else {
                let absent: Vec<_> = (0..self.size).filter(|&rank| all[rank].is_none()).collect();
                return Err(mistake.unwrap_or_else(|| missing(&absent, WHAT, self.timeout)));
            };
            let Some(hello) = self.seal.open(request.private_data()) else {
                log!(
                    Warn,
                    "rejected {}: it does not know the job's secret",
                    request.client_address()
                );
                continue;
            };
            let Ok(guest) = self.worker.accept(request) else { continue };
            guests.push(guest);
            let [rank, value] = unpack_exactly(&hello)?;
            let rank = u64::from_le_bytes(rank.try_into().map_err(|_| garbled())?) as usize;
            match all.get_mut(rank) {
                Some(free @ None) => *free = Some(value.to_vec()),
                Some(_) => {
                    mistake =
                        Some(error!(InvalidUsage, "two processes say that they are rank {rank}"))
                }
                None => {
                    mistake =
                        Some(error!(InvalidUsage, "rank {rank} came to a group of {}", self.size))
                }
            }
        }
        mistake.map_or_else(|| Ok(pack(all.into_iter().flatten())), Err)
    }

    fn attend(&self, rank: usize, own: &[u8]) -> Result<Vec<u8>> {
        let hello = self.seal.close(&pack([&(rank as u64).to_le_bytes(), own]))?;
        let (start, address) = (Instant::now(), self.address);
        let stranger =
            || error!(Rejected, "the rank 0 at {address} has another secret, or has all its ranks");
        loop {
            let host = self.worker.connect(address, &hello)?;
            let left = patience(self.timeout).saturating_sub(start.elapsed());
            // Until the seal is opened, anybody may have sent it.
            let answer = host.claim(0).wait_for(left).and_then(|it| match it.envelope().len {
                ..=LONGEST_ANSWER => take(it, &host, self.timeout),
                _ => Err(stranger()),
            });
            let error = match answer {
                Ok(answer) => return self.seal.open(&answer).ok_or_else(stranger),
                Err(error) => error,
            };
            host.abort();
            match error.kind() {
                ErrorKind::Unreachable if start.elapsed() < self.timeout => {
                    std::thread::sleep(RETRY)
                }
                ErrorKind::Unreachable | ErrorKind::TimedOut => {
                    return Err(error!(TimedOut, "{}: {error}", missing(&[0], WHAT, self.timeout)));
                }
                ErrorKind::Rejected => return Err(stranger()),
                _ => return Err(error.context(format_args!("rank 0 at {address}"))),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place_in(variables: &[(&str, &str)]) -> Result<(usize, usize)> {
        place(|name| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned()))
    }

    #[test]
    fn the_innermost_launcher_gives_the_place() {
        let slurm = [("SLURM_PROCID", "1"), ("SLURM_STEP_NUM_TASKS", "2")];
        let mpi = [("OMPI_COMM_WORLD_RANK", "3"), ("OMPI_COMM_WORLD_SIZE", "4")];
        let torch = [("RANK", "5"), ("WORLD_SIZE", "16")];
        assert_eq!(place_in(&slurm), Ok((1, 2)));
        assert_eq!(place_in(&[slurm, mpi].concat()), Ok((3, 4)));
        assert_eq!(place_in(&[slurm, mpi, torch].concat()), Ok((5, 16)));
        assert_eq!(place_in(&[("PMI_RANK", "0"), ("PMI_SIZE", "1"), ("RANK", "7")]), Ok((0, 1)));
        assert_eq!(place_in(&[]).unwrap_err().kind(), ErrorKind::InvalidUsage);
        let error = place_in(&[("RANK", "-1"), ("WORLD_SIZE", "2")]).unwrap_err();
        assert_eq!(error.to_string(), "RANK=\"-1\" is not a number");
    }

    #[test]
    fn a_seal_hides_its_text_and_opens_only_whole_and_with_its_secret() {
        let (seal, text) = (Seal::new(b"one secret"), b"a worker's address");
        let sealed = seal.close(text).unwrap();
        assert_eq!(seal.open(&sealed).unwrap(), text);
        assert!(!sealed.windows(6).any(|part| part == b"worker"));
        assert_ne!(sealed, seal.close(text).unwrap());
        assert!(Seal::new(b"another").open(&sealed).is_none());
        for index in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[index] ^= 1;
            assert!(seal.open(&changed).is_none() && seal.open(&sealed[..index]).is_none());
        }
    }
}
