//! How a thread that polls in vain lets others have its processor.
//!
//! The time that a yield takes tells who else is there. If nobody is, most yields are left out, since a
//! message that comes during one waits. If a thread that never yields is, each costs a whole time slice,
//! which no message cuts short; so for a while the pauses are brief sleeps, which a message does end. A worker with
//! many busy peers always yields: they are who has the processor, and each would have to wake it.
//!
//! Pauses are hundreds of polls apart. That is milliseconds for an event loop that spins, as Dask's does, and would
//! keep the processor from the threads that compute. So such a loop pauses at each idle poll.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::{Core, Entered};
use crate::connection::batch::LULL;

/// A yield that is quicker than the first switched to nobody. One slower than the second lost a slice.
const SWITCH: Duration = Duration::from_micros(2);
const SLICE: Duration = Duration::from_millis(1);
const LEFT_OUT: u8 = 7;
const NAP: Duration = Duration::from_micros(100);
const NAPPING_FOR: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
enum Pause {
    Yield,
    Spin { times: u8 },
    Nap { until: Instant },
}

/// Returns whether it may have made progress itself.
#[cold]
pub fn share_processor(core: &Core) -> bool {
    let began = core.is_loop().then(Instant::now);
    let has_worked = pause(core);
    if let Some(began) = began {
        Entered::new(core).inspect().parts.reactor.time_loop(began);
    }
    has_worked
}

fn pause(core: &Core) -> bool {
    thread_local!(static NEXT: Cell<Pause> = const { Cell::new(Pause::Yield) });

    match NEXT.get() {
        Pause::Spin { times: times @ 1.. } => NEXT.set(Pause::Spin { times: times - 1 }),
        Pause::Nap { until } if Instant::now() < until => return nap(core),
        _ => {
            let start = Instant::now();
            std::thread::yield_now();
            NEXT.set(match start.elapsed() {
                took if took < SWITCH => Pause::Spin { times: LEFT_OUT },
                took if took > SLICE
                    && !Entered::new(core).inspect().parts.reactor.has_many_peers() =>
                {
                    Pause::Nap { until: start + took + NAPPING_FOR }
                }
                _ => Pause::Yield,
            });
        }
    }
    false
}

/// Stays off the worker's lock for as long as a batch waits for more. Each visit stops the thread that posts for about
/// as long, so during a long burst it naps, for half of the burst so far and at most a time slice.
#[cold]
pub fn give_way() {
    // When the burst was first met, and when this last returned.
    thread_local!(static BURST: Cell<Option<(Instant, Instant)>> = const { Cell::new(None) });

    let start = Instant::now();
    let began = BURST.get().filter(|&(_, last)| start < last + 3 * NAP).map_or(start, |it| it.0);
    if start > began + NAP {
        std::thread::sleep(SLICE.min((start - began) / 2));
    }
    while Instant::now() < start + LULL {
        std::thread::yield_now();
    }
    BURST.set(Some((began, Instant::now())));
}

/// Arming is a round of its own, whose work a caller that is about to sleep must hear of.
fn nap(core: &Core) -> bool {
    let entered = Entered::new(core);
    let (is_nested, mut engine) = (entered.is_nested(), entered.engine());
    let is_armed = !is_nested && engine.arm();
    let has_news = !engine.parts.requests.due().is_empty();
    drop(engine);
    drop(entered);
    match (has_news, is_armed) {
        (true, _) => {}
        (false, true) => {
            _ = ucs::os::sleep_on(&core.descriptors()[..1], Some(Instant::now() + NAP))
        }
        (false, false) => std::thread::yield_now(),
    }
    has_news || !(is_armed || is_nested)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::Round;
    use crate::{Context, Worker};

    /// How many of 100 idle rounds are pauses, after a while of polls that are far apart.
    fn pauses_of_a_slow_loop(worker: &Worker) -> usize {
        for _ in 0..1200 {
            std::thread::sleep(Duration::from_micros(10));
            worker.progress();
        }
        pauses(worker)
    }

    fn pauses(worker: &Worker) -> usize {
        (0..100).filter(|_| worker.enter().round() == Round::Yield).count()
    }

    #[test]
    fn an_event_loop_that_spins_pauses_at_each_idle_poll_until_it_arms() -> ucs::Result<()> {
        let mut settings = ucs::Settings::default();
        settings.set("UCX_TLS", "shm,self")?;
        settings.service_thread = false;
        let worker = Context::with_settings(settings)?.worker()?;
        while !worker.enter().arm() {}
        // It may be computing between its polls.
        assert!(pauses_of_a_slow_loop(&worker) <= 1);
        worker.descriptor()?;
        assert!(pauses_of_a_slow_loop(&worker) >= 95);
        while !worker.enter().arm() {}
        assert!(pauses(&worker) <= 1);
        // So may a thread beside the one that sleeps.
        std::thread::scope(|scope| {
            assert!(scope.spawn(|| pauses_of_a_slow_loop(&worker)).join().unwrap() <= 1);
        });
        Ok(())
    }
}
