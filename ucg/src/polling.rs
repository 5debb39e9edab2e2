//! Waiting by polling, ever more slowly while nothing happens.

use std::time::{Duration, Instant};

use ucp::Worker;

/// How long a poller stays at full speed after its last work. Then it sleeps between looks, for
/// a part of the time that has passed.
const EAGER: Duration = Duration::from_millis(10);
const PAUSE_DIVISOR: u32 = 64;
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
/// Looks between readings of the clock.
const ROUNDS: u32 = 16;

/// Progresses `worker` until `is_over`, and returns `false` if that takes longer than `timeout`.
/// What is waited for is a store to memory, which can wake nobody.
pub fn spin(worker: &Worker, timeout: Duration, is_over: impl FnMut() -> bool) -> bool {
    spin_with(|| worker.progress(), timeout, is_over)
}

/// As [`spin`], with a function that makes `progress` and says whether there was any.
pub fn spin_with(
    mut progress: impl FnMut() -> bool,
    timeout: Duration,
    mut is_over: impl FnMut() -> bool,
) -> bool {
    let mut times = None;
    loop {
        let mut worked = false;
        for _ in 0..ROUNDS {
            if is_over() {
                return true;
            }
            worked |= progress();
        }
        let now = Instant::now();
        let (start, last_work) = times.get_or_insert((now, now));
        if now - *start >= timeout {
            return is_over();
        } else if worked {
            *last_work = now;
        } else if now - *last_work >= EAGER {
            std::thread::sleep(LONGEST_PAUSE.min((now - *last_work) / PAUSE_DIVISOR));
        }
    }
}
