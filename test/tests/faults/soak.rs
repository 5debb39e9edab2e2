//! Four ranks do everything at once, on several threads each, while two of them are killed and
//! restarted over and over. One of each sort has only TCP. The two that stay are watched for leaks:
//! as they run, and twice when they are alone, where what they hold can be compared closely.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use ucp::{Address, Endpoint, MemoryKind, RemoteKey, Result, Rights, Tags, Update, Worker};
use ucr_test::{Random, assert_same};

use crate::heap;
use crate::process::{Line, Process, Usage};
use crate::rig::*;

crate::cases! {
    four_ranks_outlast_their_peers_deaths: ALL;
}

const LONGEST: usize = 400_000;
/// Each writer has a slot in each region: a counter, then data. A dead one's is not reused soon.
const SLOT: usize = 8 + LONGEST;
const SLOTS: usize = 16;
const CARD: u16 = 1;
const CALL: u16 = 2;
const LAST: u64 = u64::MAX;
const WEIGH: &[u8] = b"weigh";

static STOP: AtomicBool = AtomicBool::new(false);
static CHECKED: AtomicU64 = AtomicU64::new(0);
/// The threads that talk with a peer.
static TALKING: AtomicUsize = AtomicUsize::new(0);

fn check(got: &[u8], wanted: &[u8], what: &str) {
    assert_same(got, wanted, what);
    CHECKED.fetch_add(1, SeqCst);
}

/// The bytes of a stream from `offset` on.
fn stream_bytes(offset: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).cycle().skip(offset % 251).take(251).collect();
    period.repeat(len / 251 + 1)[..len].to_vec()
}

fn talk(peer: &Endpoint, keys: &[RemoteKey; 2], slot: usize) -> Result<()> {
    let (mut random, mut tag, mut written) = (Random::new(peer.id() ^ slot as u64), 0, 0);
    let (mut counts, start) = ([None; 2], slot * SLOT);
    while !STOP.load(SeqCst) {
        let most = [16, 300, 9000, 60_000, LONGEST][random.up_to(4)];
        let (len, seed, region) = (random.up_to(most), random.word(), random.up_to(1));
        let key = &keys[region];
        match random.up_to(5) {
            0 => {
                let burst = tag..tag + 1 + random.up_to(7) as u64;
                let sends: Vec<_> =
                    burst.map(|it| peer.send(it, pattern(it, len)).start()).collect();
                tag += sends.len() as u64;
                sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
            }
            1 => {
                peer.send_synchronous(tag, &pattern(tag, len)).wait()?;
                tag += 1;
            }
            2 => peer.send_active(CALL, &seed.to_le_bytes(), &pattern(seed, len)).wait()?,
            3 => {
                peer.write(&stream_bytes(written, len)).wait()?;
                written += len;
            }
            _ => {
                let signal = (key, start, Update::Add(1u64));
                peer.put_with_signal(key, start + 8, &pattern(seed, len), signal).wait()?;
                peer.flush().wait()?;
                let got = peer.get(key, start + 8, vec![0u8; len]).start().wait()?;
                check(&got, &pattern(seed, len), "a get");
                let count = peer.fetch(key, start, Update::Add(1u64)).wait()?;
                assert!(counts[region].replace(count).is_none_or(|last| count == last + 2));
            }
        }
        thread::sleep(Duration::from_micros(random.up_to(8000) as u64));
    }
    peer.send(LAST, ()).wait().and(peer.end_stream().wait())
}

/// It takes every message, even those that a death has emptied, so that none is left behind.
fn listen(peer: &Endpoint) -> Result<()> {
    let mut lost = Ok(());
    for tag in 0.. {
        let message = peer.claim(Tags::ANY).wait()?;
        if message.envelope().tag == LAST {
            break;
        }
        assert_eq!(message.envelope().tag, tag);
        match message.into_vec().wait() {
            Ok(got) => check(&got, &pattern(tag, got.len()), "a message"),
            Err(failed) => lost = Err(failed.error),
        }
    }
    lost
}

fn read(peer: &Endpoint) -> Result<()> {
    let (mut buffer, mut offset) = (vec![0u8; 100_000], 0);
    while let len @ 1.. = peer.read(&mut buffer).wait()? {
        check(&buffer[..len], &stream_bytes(offset, len), "the stream");
        offset += len;
    }
    Ok(())
}

/// Starts the threads for the rank whose card this is: its slot, its two keys and its address. A newcomer first
/// sends its `own`, through the same endpoint, so that the streams pair up.
fn greet(me: &Worker, card: &[u8], slot: usize, own: Option<&[u8]>) {
    let keys = [0, 1].map(|it| RemoteKey::from_bytes(&card[1 + it * RemoteKey::LEN..]).unwrap());
    let address = Address::from_bytes(&card[1 + 2 * RemoteKey::LEN..]).unwrap();
    let (peer, is_mortal) = (me.endpoint(&address).unwrap(), card[0] >= 2);
    own.into_iter().for_each(|own| drop(peer.send_active(CARD, own, ()).start()));
    for job in 0..3 {
        let (peer, keys) = (peer.clone(), keys.clone());
        TALKING.fetch_add(1, SeqCst);
        thread::spawn(move || {
            let result = match job {
                0 => talk(&peer, &keys, slot),
                1 => listen(&peer),
                _ => read(&peer),
            };
            assert!(is_mortal || result.is_ok(), "{result:?}");
            TALKING.fetch_sub(1, SeqCst);
        });
    }
}

/// The least that a rank with one peer left has allocated, and has resident once the allocator has given
/// back what it only keeps.
fn weigh(me: &Worker) -> [usize; 2] {
    until(me, || TALKING.load(SeqCst) == 3 && me.enter().connections().0 == 1);
    let samples = (0..500).map(|_| {
        thread::sleep(Duration::from_millis(1));
        // SAFETY: the call has no precondition.
        unsafe { libc::malloc_trim(0) };
        [heap::live(), Usage::here().memory]
    });
    samples.fold([usize::MAX; 2], |least, it| [0, 1].map(|index| least[index].min(it[index])))
}

fn rank(transport: &str, slot: usize, cards: &[Vec<u8>], line: &Line) {
    let me = worker(transport);
    let registered = me.context().register(vec![0u8; SLOTS * SLOT], Rights::all()).unwrap();
    let allocated = me.context().allocate(SLOTS * SLOT, MemoryKind::Host, Rights::all()).unwrap();
    let [first, second] = [registered.key(), allocated.key()].map(|key| key.to_bytes());
    let card = [vec![slot as u8], first, second, me.address().to_bytes()].concat();
    let (worker, newcomers, calls) = (me.clone(), me.inbox(CARD).unwrap(), me.inbox(CALL).unwrap());
    thread::spawn(move || {
        loop {
            greet(&worker, &newcomers.next().wait().unwrap().header, slot, None);
        }
    });
    thread::spawn(move || {
        loop {
            let call = calls.next().wait().unwrap();
            let seed = u64::from_le_bytes(call.header.try_into().unwrap());
            // Its sender hears of any failure too, and knows whether it has an excuse.
            if let Ok(got) = call.data.into_vec().wait() {
                check(&got, &pattern(seed, got.len()), "an active message");
            }
        }
    });
    line.say(&card);
    for theirs in cards {
        greet(&me, theirs, slot, Some(&card));
    }
    while line.hear() == WEIGH {
        line.say(&weigh(&me).map(usize::to_le_bytes).concat());
    }
    STOP.store(true, SeqCst);
    until(&me, || TALKING.load(SeqCst) == 0);
    line.say(&CHECKED.load(SeqCst).to_le_bytes());
    line.hear();
    crate::process::exit(0);
}

fn median(samples: &[Usage], of: fn(&Usage) -> usize) -> usize {
    let mut values: Vec<_> = samples.iter().map(of).collect();
    values.sort_unstable();
    values[values.len() / 2]
}

fn four_ranks_outlast_their_peers_deaths(transport: &'static str) {
    let (kills, length) = by_form((60, Duration::from_secs(12)), (1000, Duration::from_secs(600)));
    // Each further arena would keep free pages that no trimming reaches, and hide what is really held.
    // SAFETY: the call has no precondition.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    let (mut ranks, mut random) = (Vec::<(Process, Vec<u8>)>::new(), Random::new(1));
    let mut numbers = 0..;
    let mut start_rank = |ranks: &mut Vec<(Process, Vec<u8>)>| {
        let number: usize = numbers.next().unwrap();
        let cards: Vec<_> = ranks.iter().map(|(_, card)| card.clone()).collect();
        let slot = if number < 2 { number } else { 2 + number % (SLOTS - 2) };
        let process =
            Process::fork(|line| rank([transport, "tcp"][number % 2], slot, &cards, line));
        let card = process.line.hear();
        ranks.push((process, card));
    };
    (0..4).for_each(|_| start_rank(&mut ranks));
    let mut weights = [Vec::new(), Vec::new()];
    let (start, mut samples) = (Instant::now(), [Vec::new(), Vec::new()]);
    for kill in 1..=kills {
        // Every fourth is the newest, before or while it connects.
        let is_early = kill % 4 == 2;
        thread::sleep(match is_early {
            true => Duration::from_micros(random.up_to(3000) as u64),
            false => (start + length * kill / kills).saturating_duration_since(Instant::now()),
        });
        (0..2).for_each(|rank| samples[rank].push(Usage::of(ranks[rank].0.pid)));
        ranks.remove(2 + usize::from(is_early)).0.kill();
        if kill == kills / 4 || kill == kills {
            ranks.remove(2).0.kill();
            ranks.iter().for_each(|(rank, _)| rank.line.say(WEIGH));
            for ((rank, _), weights) in ranks.iter().zip(&mut weights) {
                let said = rank.line.hear();
                let size = |it: usize| usize::from_le_bytes(said.as_chunks().0[it]);
                weights.push((size(0), size(1)));
            }
            start_rank(&mut ranks);
        }
        start_rank(&mut ranks);
    }
    thread::sleep(Duration::from_millis(500));
    ranks.iter().for_each(|(rank, _)| rank.line.say(b""));
    let checked =
        ranks.iter().map(|(rank, _)| u64::from_le_bytes(rank.line.hear().try_into().unwrap()));
    let checked: Vec<_> = checked.collect();
    eprintln!(
        "{kills} kills in {:.0?}; the last ranks checked {checked:?} transfers",
        start.elapsed()
    );
    assert!(checked[0].min(checked[1]) > u64::from(kills));
    for weights in weights {
        eprintln!("allocated and resident, after a quarter and at the end: {weights:?}");
        // After a short first quarter a socket's buffers may still have to grow.
        assert!(weights[1].0 <= weights[0].0 + by_form(192 << 10, 64 << 10));
        assert!(weights[1].1 <= weights[0].1 + (1 << 20));
    }
    for samples in samples {
        let quarter = samples.len() / 4;
        let [early, late] =
            [&samples[quarter..2 * quarter], &samples[3 * quarter..]].map(|part| Usage {
                descriptors: median(part, |it| it.descriptors),
                mappings: median(part, |it| it.mappings),
                memory: median(part, |it| it.memory),
            });
        eprintln!("second quarter: {early:?}; last quarter: {late:?}");
        assert!(late.descriptors <= early.descriptors + 4 && late.mappings <= early.mappings + 6);
        assert!(late.memory <= early.memory + by_form(8 << 20, 3 << 20));
    }
    ranks.iter().for_each(|(rank, _)| rank.line.say(b""));
    ranks.into_iter().for_each(|(rank, _)| rank.join());
}
