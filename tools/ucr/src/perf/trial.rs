//! One test at one size: first its latency, then its rate.
//!
//! Both go in rounds. The ends fill their buffers, meet, run the timed operations, meet again and
//! check every byte. So all data is checked, and neither end fills or checks while the clock runs.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde_json::{Value, json};
use ucp::Counter;
use ucs::Result;

use super::buffer::Pattern;
use super::control::{self, printable};
use super::link::Link;
use super::operations::Operations;
use super::plan::{Plan, Test};

/// Up to this size, the time to read the clock would show in a latency.
const SHORT: usize = 4096;

pub struct Measured {
    /// The nanoseconds that single operations took, each times `legs`.
    pub samples: Histogram<u64>,
    /// Two where a sample is a round trip.
    pub legs: u32,
    /// Operations per second, with a window of them in flight.
    pub rate: f64,
    /// The bytes of the timed rounds, which were all checked.
    pub checked: usize,
    /// The ways that the data took, the most used first.
    pub paths: Vec<String>,
    /// Why some of it had to leave the chosen path.
    pub fallback: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Latency,
    Rate,
}

struct Trial<'a> {
    link: &'a Link,
    plan: Plan,
    /// A worker that is its own peer both leads and follows.
    leads: bool,
    follows: bool,
    operations: Operations<'a>,
    pattern: Pattern,
    round: usize,
    /// The counts of operations that had ended, and had arrived, before this round.
    before: (usize, usize),
    stamps: Vec<Instant>,
    counters: Vec<Counter>,
}

/// Runs `plan` with the peer, for about `time` in each phase.
pub fn lead(link: &Link, plan: Plan, time: Duration) -> Result<Measured> {
    let seed = ucs::os::random_id()?;
    let mut trial = Trial::new(link, plan, true, seed).map_err(|cause| link.give_up(cause))?;
    trial.lead(seed, time).map_err(|cause| link.give_up(cause))
}

/// Takes part in the leader's next trial. Returns whether there was one.
pub fn follow(link: &Link) -> Result<bool> {
    let order = link.receive().map_err(|cause| link.give_up(cause))?;
    if order.is_null() {
        return Ok(false);
    }
    let terms = Plan::from_json(&order["plan"]).zip(order["seed"].as_u64());
    let trial =
        terms.ok_or_else(control::foreign).and_then(|it| Trial::new(link, it.0, false, it.1));
    let mut trial = trial.map_err(|cause| link.give_up(cause))?;
    trial.follow(&order["keys"]).map(|()| true).map_err(|cause| link.give_up(cause))
}

impl<'a> Trial<'a> {
    fn new(link: &'a Link, plan: Plan, leads: bool, seed: u64) -> Result<Self> {
        let counters = link.worker.enter().counters();
        Ok(Self {
            link,
            plan,
            leads,
            follows: !leads || link.is_to_myself(),
            operations: Operations::new(link, plan, leads)?,
            pattern: Pattern::new(seed, plan.slots() * plan.size)?,
            round: 0,
            before: (0, 0),
            stamps: Vec::with_capacity(plan.slots() + 1),
            counters,
        })
    }

    fn lead(&mut self, seed: u64, time: Duration) -> Result<Measured> {
        let (link, plan, keys) = (self.link, self.plan, self.operations.keys());
        link.send(&json!({"plan": plan.to_json(), "seed": seed, "keys": keys}))?;
        self.operations.reach(&if self.follows { keys } else { link.receive()? })?;

        let legs = if plan.test.is_noticed() && !self.follows { 2 } else { 1 };
        let mut samples = Histogram::new(3).expect("three digits are within its range");
        let singles = self.lead_phase(Phase::Latency, time, |stamps| {
            stamps.windows(2).for_each(|pair| samples += (pair[1] - pair[0]).as_nanos() as u64);
        })?;
        let mut spent = Duration::ZERO;
        let count = self.lead_phase(Phase::Rate, time, |stamps| spent += stamps[1] - stamps[0])?;

        let (ours, theirs) = (self.account(), link.receive()?);
        let sender = if plan.test.fetches() && !self.follows { &theirs } else { &ours };
        let paths = sender["paths"].as_array().into_iter().flatten().filter_map(Value::as_str);
        Ok(Measured {
            samples,
            legs,
            rate: count as f64 / spent.as_secs_f64(),
            checked: (singles * legs as usize + count) * plan.size,
            paths: match self.operations.is_mapped() {
                true => vec!["mapped memory".into()],
                false => paths.map(printable).collect(),
            },
            fallback: theirs["fallback"].as_str().or(ours["fallback"].as_str()).map(printable),
        })
    }

    /// Returns how many operations were timed. Rounds grow until they fill the buffers or take a
    /// tenth of `time`; those rounds are the warm-up.
    fn lead_phase(
        &mut self,
        phase: Phase,
        time: Duration,
        mut record: impl FnMut(&[Instant]),
    ) -> Result<usize> {
        let slots = self.plan.slots();
        // A rate needs a full window even where time is short.
        let mut count = slots.min(if phase == Phase::Rate { self.plan.window } else { 2 });
        // The first round also pays for connecting and mapping, which says nothing of the rest.
        self.lead_round(phase, count)?;
        while self.lead_round(phase, count)? < time / 10 && count < slots {
            count = slots.min(count * 4);
        }
        let (start, mut total) = (Instant::now(), 0);
        while total == 0 || start.elapsed() < time {
            self.lead_round(phase, count)?;
            record(&self.stamps);
            total += count;
        }
        self.meet(0).map(|()| total)
    }

    fn meet(&self, number: usize) -> Result<()> {
        self.link.tell(number)?;
        self.link.hear(number).map(drop)
    }

    fn lead_round(&mut self, phase: Phase, count: usize) -> Result<Duration> {
        self.prepare(count)?;
        self.meet(count)?;
        let start = Instant::now();
        match phase {
            Phase::Latency if self.plan.test.is_noticed() => self.ping(count)?,
            Phase::Latency => self.access_singly(count)?,
            Phase::Rate => {
                self.stream(count)?;
                self.stamps.extend([start, Instant::now()]);
            }
        }
        let took = start.elapsed();
        self.meet(0)?;
        self.check(phase, count).map(|()| took)
    }

    fn follow(&mut self, keys: &Value) -> Result<()> {
        let link = self.link;
        self.operations.reach(keys)?;
        link.send(&self.operations.keys())?;
        for phase in [Phase::Latency, Phase::Rate] {
            while let count @ 1.. = link.hear(self.plan.slots())? {
                self.prepare(count)?;
                link.tell(count)?;
                match phase {
                    _ if !self.plan.test.is_noticed() => {}
                    Phase::Latency => self.pong(count)?,
                    Phase::Rate => self.stream(count)?,
                }
                link.tell(link.hear(0)?)?;
                self.check(phase, count)?;
            }
            link.tell(0)?;
        }
        link.send(&self.account())
    }

    fn prepare(&mut self, count: usize) -> Result<()> {
        self.round += 1;
        self.before = (self.link.tallies.started.ended(), self.operations.arrived());
        self.stamps.clear();
        self.operations.rewind();
        let data = self.pattern.of(self.round, self.leads, count * self.plan.size);
        // SAFETY: the last round is over on both ends.
        unsafe { self.operations.outgoing.fill(data) }
    }

    fn check(&self, phase: Phase, count: usize) -> Result<()> {
        let Plan { test, size, .. } = self.plan;
        let data = |from_leader| self.pattern.of(self.round, from_leader, count * size);
        let is_answered = phase == Phase::Latency && test.is_noticed();
        if is_answered || if test.fetches() { self.leads } else { self.follows } {
            // SAFETY: the round is over on both ends.
            unsafe { self.operations.incoming.check(data(self.follows), size) }?;
        }
        if test == Test::Atomic && self.follows {
            let words = data(self.leads).as_chunks().0.iter().map(|it| u64::from_le_bytes(*it));
            let sums: Vec<_> = words.flat_map(|word| word.wrapping_add(1).to_le_bytes()).collect();
            // SAFETY: as above.
            unsafe { self.operations.outgoing.check(&sums, size) }?;
        }
        Ok(())
    }

    /// Waits until this many of the round's operations have ended, and this many have arrived.
    #[inline(always)]
    fn wait(&self, ended: usize, arrived: usize) -> Result<()> {
        let (tally, (ended_before, arrived_before)) = (&self.link.tallies.started, self.before);
        self.link.wait(|| {
            tally.ended() >= ended_before + ended
                && self.operations.arrived() >= arrived_before + arrived
        })
    }

    fn flush(&self) -> Result<()> {
        self.link.complete(|it| self.link.worker.enter().flush(Some(self.link.peer), || it))
    }

    /// Stamps one point of each round trip. For a short message that is while it is on its way, where
    /// reading the clock delays nothing.
    fn ping(&mut self, count: usize) -> Result<()> {
        let is_short = self.plan.size <= SHORT;
        self.stamps.extend((!is_short).then(Instant::now));
        for slot in 0..count {
            self.operations.start(slot);
            self.operations.expect(slot);
            self.stamps.extend(is_short.then(Instant::now));
            self.wait(slot + 1, slot + 1)?;
            self.stamps.extend((!is_short).then(Instant::now));
        }
        Ok(())
    }

    fn pong(&self, count: usize) -> Result<()> {
        for slot in 0..count {
            self.operations.expect(slot);
            self.wait(slot, slot + 1)?;
            self.operations.start(slot);
        }
        self.wait(count, count)
    }

    fn access_singly(&mut self, count: usize) -> Result<()> {
        self.stamps.push(Instant::now());
        for slot in 0..count {
            self.operations.start(slot);
            if self.plan.test == Test::Put {
                self.flush()?;
            }
            self.wait(slot + 1, 0)?;
            self.stamps.push(Instant::now());
        }
        Ok(())
    }

    /// Keeps a window of operations in flight. The leader returns once all are known to have arrived.
    fn stream(&self, count: usize) -> Result<()> {
        let (sends, receives) = (self.leads, self.follows && self.plan.test.is_noticed());
        let wait = |done| self.wait(if sends { done } else { 0 }, if receives { done } else { 0 });
        for slot in 0..count {
            wait((slot + 1).saturating_sub(self.plan.window))?;
            if receives {
                self.operations.expect(slot);
            }
            if sends {
                self.operations.start(slot);
            }
        }
        wait(count)?;
        if receives {
            self.link.tell(0)?;
        }
        match self.plan.test {
            Test::Put => self.flush(),
            test if sends && test.is_noticed() => self.link.hear(0).map(drop),
            _ => Ok(()),
        }
    }

    /// How this end's data travelled, by the worker's own counters.
    fn account(&self) -> Value {
        let worker = self.link.worker.enter();
        let mut used = BTreeMap::<_, (u64, u64)>::new();
        let mut fallbacks = 0;
        for now in worker.counters() {
            let key = (now.protocol, now.transport);
            let before = self.counters.iter().find(|it| (it.protocol, it.transport) == key);
            let since = |field: fn(&Counter) -> u64| field(&now) - before.map_or(0, field);
            used.insert(key, (since(|it| it.bytes), since(|it| it.messages)));
            fallbacks += since(|it| it.fallbacks);
        }
        let mut used: Vec<_> = used.into_iter().collect();
        used.sort_by_key(|(_, amounts)| std::cmp::Reverse(*amounts));
        // The messages that keep the ends in step have no bytes, so they are left out here.
        let most = used.first().map_or(0, |(_, (bytes, _))| *bytes);
        let shown = used.iter().filter(|(_, (bytes, _))| bytes * 20 > most).count().max(1);
        let paths =
            used.iter().take(shown).map(|((protocol, over), _)| format!("{protocol} ({over})"));
        let [from, to] = self.plan.memory;
        let path = worker.path(self.link.peer, self.plan.size, from, to).ok();
        let fallback = path.and_then(|path| path.fallback).filter(|_| fallbacks > 0);
        json!({"paths": Value::from_iter(paths), "fallback": fallback.map(|it| it.to_string())})
    }
}
