//! Running a case on several ranks.

use std::fmt::Debug;
use std::sync::{Barrier, Mutex};

use ucg::{Communicator, ErrorKind, Group, MemoryKind, Requirements, Result, Window};
use ucp::{Context, Settings};

pub type Variables<'a> = &'a [(&'a str, &'a str)];

/// How the ranks reach each other.
pub struct Path {
    pub name: &'static str,
    pub variables: Variables<'static>,
}

pub const TCP: Variables = &[("UCX_TLS", "tcp,self,cuda_copy")];
pub const PATHS: &[Path] = &[
    Path { name: "mapped", variables: &[("UCX_TLS", "sm,self,cuda")] },
    Path {
        name: "unmapped",
        variables: &[("UCX_TLS", "sm,self,cuda"), ("UCR_WINDOW_MAPPING", "n")],
    },
    Path { name: "tcp", variables: TCP },
];

#[derive(Clone, Copy)]
pub struct Setup {
    pub path: &'static Path,
    pub kind: MemoryKind,
}

impl Setup {
    pub fn is_mapped(self) -> bool {
        self.path.name == "mapped"
    }

    pub fn run<T: Send>(self, size: usize, body: impl Fn(Group) -> T + Sync) -> Vec<T> {
        run(&vec![self.path.variables; size], body)
    }
}

/// A context that stays on loopback, and gives up long before a test's limit.
pub fn context(variables: Variables) -> Context {
    let mut settings = Settings::default();
    for (name, value) in
        [("UCX_NET_DEVICES", "lo"), ("UCR_GROUP_TIMEOUT", "20s")].iter().chain(variables)
    {
        settings.set(name, value).unwrap();
    }
    Context::with_settings(settings).unwrap()
}

/// Runs `body` on a thread for each of `0..count`, and gives the results in order.
pub fn together<T: Send>(count: usize, body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// An all-gather among threads, for one use.
pub struct Board(Mutex<Vec<Vec<u8>>>, Barrier);

impl Board {
    pub fn new(size: usize) -> Self {
        Self(Mutex::new(vec![Vec::new(); size]), Barrier::new(size))
    }

    pub fn all_gather(&self, rank: usize) -> impl FnOnce(&[u8], &mut [u8]) -> Result<()> {
        move |own, all| {
            self.0.lock().unwrap()[rank] = own.to_vec();
            self.1.wait();
            all.copy_from_slice(&self.0.lock().unwrap().concat());
            Ok(())
        }
    }
}

/// Runs `body` on a rank for each set of variables.
pub fn run<T: Send>(variables: &[Variables], body: impl Fn(Group) -> T + Sync) -> Vec<T> {
    run_in(&variables.iter().copied().map(context).collect::<Vec<_>>(), body)
}

pub fn run_in<T: Send>(contexts: &[Context], body: impl Fn(Group) -> T + Sync) -> Vec<T> {
    let (size, board) = (contexts.len(), Board::new(contexts.len()));
    together(size, |rank| {
        body(Group::from_all_gather(&contexts[rank], rank, size, board.all_gather(rank)).unwrap())
    })
}

/// Checks that it failed with this kind, and a message that has `text`.
#[track_caller]
pub fn fails<T: Debug>(result: Result<T>, kind: ErrorKind, text: &str) -> ucg::Error {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(text),
        "{error:?} is not {kind:?}: {text}"
    );
    error
}

/// Checks that every rank has the same.
#[track_caller]
pub fn same<T: Debug + PartialEq>(results: Vec<T>) {
    assert!(results.iter().all(|result| *result == results[0]), "{results:#?}");
}

pub fn communicator(group: &Group) -> Communicator {
    group.communicator(&Requirements::default()).unwrap()
}

pub fn read(window: &Window, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0xee; len];
    window.memory().read(offset, &mut bytes).unwrap();
    bytes
}
