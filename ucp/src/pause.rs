//! How a thread that polls in vain lets others have its processor.
//!
//! The time that a yield takes tells who else is there. If nobody is, most yields are left out, since a
//! message that comes during one waits. If a thread that never yields is, each costs a whole time slice,
//! which no message cuts short; so for a while the pauses are brief sleeps, which a message does end.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use crate::raw::Core;

/// A yield that is quicker than the first switched to nobody. One slower than the second lost a slice.
const SWITCH: Duration = Duration::from_micros(2);
const SLICE: Duration = Duration::from_millis(1);
const LEFT_OUT: u8 = 7;
const NAP: Duration = Duration::from_micros(100);
const NAPPING_FOR: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
enum Next {
    Yield,
    Spin { times: u8 },
    Nap { until: Instant },
}

#[cold]
pub fn share_processor(core: &Core) {
    thread_local!(static NEXT: Cell<Next> = const { Cell::new(Next::Yield) });

    match NEXT.get() {
        Next::Spin { times: times @ 1.. } => NEXT.set(Next::Spin { times: times - 1 }),
        Next::Nap { until } if Instant::now() < until => {
            let is_armed = core.enter().arm_for_nap();
            let timeout = Instant::now() + NAP;
            match is_armed {
                true => _ = ucs::os::sleep_on(&[core.poller.as_fd()], Some(timeout)),
                false => std::thread::yield_now(),
            }
        }
        _ => {
            let start = Instant::now();
            std::thread::yield_now();
            NEXT.set(match start.elapsed() {
                took if took < SWITCH => Next::Spin { times: LEFT_OUT },
                took if took > SLICE => Next::Nap { until: start + took + NAPPING_FOR },
                _ => Next::Yield,
            });
        }
    }
}
