//! Finding this host's processes, and asking them all at once for their snapshots.
//!
//! Their sockets' names are in `/proc/net/unix`. A name proves nothing, so the kernel is asked whose each socket is.

mod procfs;

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use socket2::SockAddr;
use ucp::Snapshot;
use ucp::snapshot::Name;
use ucs::os::{self, Socket};
use ucs::{Identity, Launch, OsContext, Result, error};

use self::procfs::{awaits_launcher, is_stopped, is_under, own_id, owner, variable};
use crate::diagnosis::{Process, Response};

/// The processes that have not answered are given up when none has for this long.
const SILENCE: Duration = Duration::from_secs(2);
const LONGEST_ANSWER: usize = 1 << 28;
/// A listener's flags in `/proc/net/unix`.
const LISTENS: &str = "00010000";

struct Listener {
    name: String,
    user: u32,
    /// Its process's id, as that sees it.
    process: u32,
    inode: String,
}

struct Query {
    process: u32,
    socket: Option<Socket>,
    answer: Vec<u8>,
}

fn listeners() -> Result<Vec<Listener>> {
    let sockets = fs::read("/proc/net/unix").os("read /proc/net/unix")?;
    let listener = |line: &str| {
        let (fields, name) = line.split_once(" @")?;
        // A call that is under way has its listener's name too.
        let [_, _, _, LISTENS, _, _, inode] = Vec::from_iter(fields.split_whitespace())[..] else {
            return None;
        };
        let mut numbers = name.strip_prefix(Snapshot::SOCKET)?.split('-').skip(1).map(str::parse);
        let (user, process) = (numbers.next()?.ok()?, numbers.next()?.ok()?);
        Some((name.to_owned(), Listener { name: name.into(), user, process, inode: inode.into() }))
    };
    // A list that changes as it is read may have a line twice.
    let listeners =
        BTreeMap::from_iter(String::from_utf8_lossy(&sockets).lines().filter_map(listener));
    Ok(listeners.into_values().collect())
}

fn may_ask(user: u32) -> bool {
    [0, user].contains(&os::user())
}

impl Listener {
    /// The process that it is named after, if that is its user's and has it open.
    fn holder(&self) -> Option<u32> {
        let holds = |&process: &u32| {
            own_id(process) == self.process
                && owner(process) == Some(self.user)
                && procfs::has_socket(process, &self.inode)
        };
        // In a container it has another id than here.
        std::iter::once(self.process).chain(procfs::all()).find(holds)
    }

    fn call(&self) -> Option<Query> {
        let address = SockAddr::unix(format!("\0{}", self.name)).ok()?;
        let (process, socket) = match Socket::dial(&address) {
            Ok(socket) if may_ask(self.user) && socket.peer_user() == Some(self.user) => {
                // One that has no id here is believed only if it is the caller's own.
                let named = Some(self.process).filter(|_| self.user == os::user());
                (socket.peer_process().or(named)?, Some(socket))
            }
            // Earlier calls fill its queue.
            Err(error) if error.kind() == WouldBlock => (self.holder()?, None),
            _ => return None,
        };
        Some(Query { process, socket: socket.filter(|_| !is_stopped(process)), answer: Vec::new() })
    }
}

impl Query {
    /// Reads what has come, and hangs up at the end.
    fn read(&mut self) {
        let mut piece = [0; 1 << 16];
        while let Some(socket) = &self.socket {
            match socket.read_bytes(&mut piece) {
                Ok(len @ 1..) if self.answer.len() < LONGEST_ANSWER => {
                    self.answer.extend(&piece[..len])
                }
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => return,
                _ => self.socket = None,
            }
        }
    }

    /// Without an answer, the kernel tells who it is. One that has ended meanwhile is left out.
    fn into_process(self) -> Result<Option<Process>> {
        let Self { process, answer, .. } = self;
        match crate::diagnosis::parse::<Snapshot>(&answer) {
            Err(error) if error.kind() == ucs::ErrorKind::Unsupported => {
                return Err(error.context(format_args!("process {process}")));
            }
            Err(_) => {}
            Ok(mut snapshots) => {
                let awaits_launcher = awaits_launcher(process);
                return Ok(snapshots.pop().map(|it| Process { awaits_launcher, ..it.into() }));
            }
        }
        let Launch { rank, ranks, job } = Launch::read(|name| variable(process, name));
        Ok(procfs::is_alive(process).then(|| Process {
            name: Name { rank, host: Identity::current().host(), process: own_id(process) },
            program: procfs::program(process),
            job,
            ranks,
            state: if is_stopped(process) { Response::Stopped } else { Response::Silent },
            awaits_launcher: Some(false),
            snapshot: None,
        }))
    }
}

/// Fails unless each of the `wanted` processes can be asked.
pub fn check(wanted: &[u32]) -> Result<()> {
    let listeners = listeners()?;
    wanted.iter().try_for_each(|&process| {
        let id = own_id(process);
        let why = match owner(process) {
            None => "does not exist",
            Some(owner) if !may_ask(owner) => "belongs to another user",
            _ if listeners.iter().any(|listener| {
                listener.process == id || is_under(listener.process, &[process])
            }) =>
            {
                return Ok(());
            }
            _ => {
                "has no UCR context, nor has a process that it started; or they have \
                 UCR_SERVICE_THREAD=n, or are in another network namespace"
            }
        };
        Err(error!(InvalidInput, "process {process} {why}"))
    })
}

/// The `wanted` processes and their descendants, or if none is, all of this user's. Those that have ended are left out.
pub fn processes(wanted: &[u32]) -> Result<Vec<Process>> {
    // A host has more ranks than the usual limit allows for only rarely, and those are then silent.
    let _ = os::allow_descriptors(1 << 16);
    let ids = Vec::from_iter(wanted.iter().map(|&it| own_id(it)));
    let is_wanted = |listener: &&Listener| match wanted {
        [] => listener.user == os::user(),
        _ => ids.contains(&listener.process) || is_under(listener.process, wanted),
    };
    let mut queries =
        Vec::from_iter(listeners()?.iter().filter(is_wanted).filter_map(Listener::call));
    queries.retain(|query| wanted.is_empty() || is_under(query.process, wanted));
    let mut deadline = Instant::now() + SILENCE;
    loop {
        let open = Vec::from_iter(queries.iter_mut().filter(|query| query.socket.is_some()));
        if open.is_empty() || Instant::now() >= deadline {
            break;
        }
        let sockets = Vec::from_iter(open.iter().flat_map(|query| &query.socket).map(AsFd::as_fd));
        let news = os::sleep_on(&sockets, Some(deadline));
        for (query, _) in open.into_iter().zip(news).filter(|&(_, has_news)| has_news) {
            query.read();
            if query.socket.is_none() {
                deadline = Instant::now() + SILENCE;
            }
        }
    }
    queries.into_iter().filter_map(|query| query.into_process().transpose()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_is_not_believed_unless_it_is_the_user_s_that_it_names() {
        let name = format!("ucr-test-{:016x}", os::random_id().unwrap());
        let listener = Socket::bound(&SockAddr::unix(format!("\0{name}")).unwrap()).unwrap();
        listener.listen(2).unwrap();
        let listener =
            |user| Listener { name: name.clone(), user, process: 0, inode: String::new() };
        assert_eq!(listener(os::user()).call().map(|it| it.process), Some(std::process::id()));
        assert!(listener(os::user() + 1).call().is_none());
    }
}
