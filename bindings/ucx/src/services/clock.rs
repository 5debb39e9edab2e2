//! The rate of the counter that code inlined into `ucx_perftest` reads as its clock.

use std::ffi::c_uint;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::abi::UCS_YES;

/// Tells that code to read the time-stamp counter, and not the time of day.
#[unsafe(no_mangle)]
static mut ucs_arch_x86_enable_rdtsc: c_uint = UCS_YES;

fn ticks() -> u64 {
    // SAFETY: reading the counter has no effect.
    #[cfg(target_arch = "x86_64")]
    return unsafe { std::arch::x86_64::_rdtsc() };
    // SAFETY: reading the counter has no effect.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        let ticks;
        std::arch::asm!("isb", "mrs {}, cntvct_el0", out(reg) ticks);
        ticks
    }
}

/// The counter and the clock at one moment: the least disturbed of several readings.
fn reading() -> (u64, Instant) {
    let attempts = (0..16).map(|_| (ticks(), Instant::now(), ticks()));
    let best = attempts.min_by_key(|(before, _, after)| after.wrapping_sub(*before));
    best.map(|(before, now, after)| (before.midpoint(after), now)).expect("there are attempts")
}

#[unsafe(no_mangle)]
extern "C" fn ucs_get_cpu_clocks_per_sec() -> f64 {
    static RATE: LazyLock<f64> = LazyLock::new(|| {
        let (first, start) = reading();
        std::thread::sleep(Duration::from_millis(2));
        let (last, end) = reading();
        last.wrapping_sub(first) as f64 / (end - start).as_secs_f64()
    });
    *RATE
}
