//! What the transport has done, for tests and diagnosis.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    /// It costs no locked instruction, so it may miss some of what several threads add at once.
    #[inline]
    pub fn add_quickly(&self, count: usize) {
        self.0.store(self.get() + count as u64, Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

macro_rules! counters {
    ($($name:ident),+) => {
        /// docs/infiniband.md says what each counts.
        #[derive(Default)]
        pub struct Counters {
            $(pub $name: Counter,)+
        }

        impl Counters {
            pub fn list(&self) -> Vec<(String, u64)> {
                vec![$((stringify!($name).into(), self.$name.get())),+]
            }
        }
    };
}

counters! {
    work_requests, doorbells, inline_sends, buffered_sends, datagram_sends, socket_sends, reads, writes, atomics, read_backs,
    joined_immediates, separate_immediates, registrations, cache_hits, grants, revocations, proven_paths,
    failed_paths, returned_paths, datagram_paths, datagrams, retransmissions
}
