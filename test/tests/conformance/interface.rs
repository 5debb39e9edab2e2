//! What a multiplexed interface promises: its poll names the connections with work, and once it is armed
//! its descriptor has news of them.

use std::collections::BTreeSet;

use uct::{Interface, Token};

use crate::eventually;
use crate::link::{End, Message};
use crate::subject::Subject;
use crate::watch::Watch;

crate::cases! {
    a_poll_names_each_connection_that_has_a_frame: Channel, Multiplexed;
    a_frame_on_any_connection_wakes_an_armed_interface: Channel, Multiplexed;
    a_frame_is_reported_though_another_channel_was_polled_first: Channel, Multiplexed;
    a_hang_up_is_reported_for_its_own_connection: Channel, Multiplexed;
    room_is_reported_to_a_blocked_connection: Channel, Multiplexed;
    a_channel_that_goes_with_unread_frames_harms_no_other: Channel, Multiplexed;
    channels_can_close_after_their_interface: Channel, Multiplexed;
}

const PEERS: usize = 3;

/// A worker with several connections, and their far ends, each in a worker of its own.
struct Star {
    interface: Box<dyn Interface>,
    watch: Watch,
    near: Vec<End>,
    far: Vec<End>,
}

/// It uses every byte, and is no small number that a transport might have in its place.
fn token(index: usize) -> Token {
    0xfedc_ba98_7654_3210 + index as Token
}

impl Star {
    fn new(subject: &Subject) -> Self {
        let (interface, watch) = (subject.interface(), Watch::new());
        watch.add(interface.descriptor().unwrap(), false);
        let mut star = Self { interface, watch, near: Vec::new(), far: Vec::new() };
        (0..PEERS).for_each(|_| star.connect(subject));
        star
    }

    fn connect(&mut self, subject: &Subject) {
        let mut controls = subject.controls();
        let near = self.interface.channel(controls.remove(0), token(self.near.len())).unwrap();
        near.descriptor().into_iter().for_each(|descriptor| self.watch.add(descriptor, false));
        let mut ends = [End::new(subject, near, None), subject.open(controls.remove(0))];
        subject.warm(&mut ends);
        let [near, far] = ends;
        self.near.push(near);
        self.far.push(far);
    }

    /// The connections that the interface reports, or whose own descriptors have news.
    fn poll(&mut self) -> BTreeSet<usize> {
        if self.watch.take_news() {
            self.interface.notified();
        }
        let mut tokens = Vec::new();
        self.interface.poll(&mut tokens);
        assert!(tokens.iter().all(|it| (token(0)..token(64)).contains(it)), "{tokens:x?}");
        let all = 0..self.near.len();
        let is_due = |&index: &usize| self.near[index].take_news() | tokens.contains(&token(index));
        let due: BTreeSet<_> = all.filter(is_due).collect();
        due.iter().for_each(|&index| self.near[index].channel.notified());
        due
    }

    /// Brings the worker to where it may sleep, with no news left over.
    fn settle(&mut self) {
        eventually("the worker agrees to sleep", || {
            self.poll();
            let is_armed = |end: &mut End| {
                assert_eq!(end.receive().unwrap(), None);
                end.flush();
                end.channel.arm(false)
            };
            (self.near.iter_mut().all(is_armed) && self.arm()).then_some(())
        });
    }

    fn arm(&mut self) -> bool {
        let is_armed = self.interface.arm();
        let has_news = self.watch.take_news();
        if has_news {
            self.interface.notified();
        }
        is_armed && !has_news
    }

    /// Sleeps whenever the interface allows, and gives connection `index` a `turn` whenever it is
    /// reported, until that yields something.
    fn serve<T>(&mut self, index: usize, mut turn: impl FnMut(&mut End) -> Option<T>) -> T {
        eventually("the connection is reported", || {
            if self.interface.arm() {
                self.watch.await_news();
                self.interface.notified();
            }
            let mut is_due = self.poll().contains(&index);
            while is_due {
                if let Some(outcome) = turn(&mut self.near[index]) {
                    return Some(outcome);
                }
                is_due = !self.near[index].channel.arm(false);
            }
            None
        })
    }

    fn next(&mut self, index: usize) -> Message {
        self.serve(index, |end| end.receive().unwrap())
    }
}

fn a_poll_names_each_connection_that_has_a_frame(subject: &Subject) {
    let mut star = Star::new(subject);
    for senders in [&[1][..], &[0, 2], &[2], &[0, 1, 2]] {
        star.settle();
        senders.iter().for_each(|&index| star.far[index].send(&Message::new(index, 3000)));
        let mut heard = Vec::new();
        eventually("every sender is reported", || {
            for index in star.poll() {
                heard.extend(star.near[index].receive().unwrap().map(|message| (index, message)));
            }
            (heard.len() == senders.len()).then_some(())
        });
        assert!(heard.into_iter().all(|(index, message)| message == Message::new(index, 3000)));
    }
    eventually("a poll reports nothing", || star.poll().is_empty().then_some(()));
}

fn a_frame_on_any_connection_wakes_an_armed_interface(subject: &Subject) {
    let mut star = Star::new(subject);
    for index in [2, 0, 0, 1] {
        star.settle();
        star.far[index].send(&Message::new(index, 8));
        star.watch.await_news();
        star.interface.notified();
        assert_eq!(star.next(index), Message::new(index, 8));
    }
}

/// The other channel's calls may take the frame out of whatever the two share.
fn a_frame_is_reported_though_another_channel_was_polled_first(subject: &Subject) {
    let mut star = Star::new(subject);
    star.settle();
    star.far[0].send(&Message::new(0, 8));
    star.watch.await_news();
    star.interface.notified();
    assert_eq!(star.near[1].receive().unwrap(), None);
    assert_eq!(star.next(0), Message::new(0, 8));
}

fn a_hang_up_is_reported_for_its_own_connection(subject: &Subject) {
    let mut star = Star::new(subject);
    star.settle();
    star.far.pop();
    star.serve(PEERS - 1, |end| end.receive().err());
    star.near.pop();
    star.settle();
}

fn room_is_reported_to_a_blocked_connection(subject: &Subject) {
    let (mut star, mut count) = (Star::new(subject), 0);
    star.settle();
    eventually("the blocked worker agrees to sleep", || {
        star.poll();
        count += star.near[1].fill(100).len();
        (star.near[1].channel.arm(true) && star.arm()).then_some(())
    });
    for _ in 0..count - star.near[1].held() {
        star.far[1].next();
    }
    star.serve(1, |end| {
        end.flush();
        end.channel.reserve(100)
    });
}

fn a_channel_that_goes_with_unread_frames_harms_no_other(subject: &Subject) {
    let mut star = Star::new(subject);
    for round in 0..4 {
        star.settle();
        star.far[0].send(&Message::new(round, 500));
        (0..8).for_each(|number| star.far[PEERS - 1].send(&Message::new(100 + number, 3000)));
        star.watch.await_news();
        star.interface.notified();
        drop((star.near.pop(), star.far.pop()));
        star.connect(subject);
        assert_eq!(star.next(0), Message::new(round, 500));
        star.settle();
        star.far[PEERS - 1].send(&Message::new(round, 8));
        assert_eq!(star.next(PEERS - 1), Message::new(round, 8));
    }
}

fn channels_can_close_after_their_interface(subject: &Subject) {
    let Star { interface, near, far, .. } = Star::new(subject);
    drop(interface);
    for (index, (mut near, mut far)) in near.into_iter().zip(far).enumerate() {
        near.send(&Message::new(index, 3000));
        eventually("the close is ready", || near.channel.close().is_ready().then_some(()));
        drop(near);
        assert_eq!(far.rest().0, [Message::new(index, 3000)]);
    }
}
