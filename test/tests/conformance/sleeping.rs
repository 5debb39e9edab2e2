//! Sleeping on a channel's descriptor: no wake-up is lost, and an idle end does get to sleep.

use std::thread;

use ucr_test::Random;
use uct::Sent;

use crate::eventually;
use crate::link::{End, Link, Message, Way};
use crate::subject::Subject;

crate::cases! {
    an_end_with_a_frame_to_receive_is_not_left_asleep: Channel;
    a_frame_wakes_an_armed_end: Channel, Sleep;
    a_hang_up_wakes_an_armed_end: Channel, TwoEnds, Sleep;
    a_hang_up_behind_a_frame_is_not_slept_through: Channel, TwoEnds, Sleep;
    room_wakes_a_blocked_end: Channel, TwoEnds, Sleep;
    a_hang_up_wakes_a_blocked_end: Channel, TwoEnds, Sleep;
    two_threads_that_sleep_at_every_chance_keep_talking: Channel, TwoEnds, Sleep;
}

/// Brings an end that has nothing to receive to where it agrees to sleep, with no news left over.
fn put_to_sleep(end: &mut End, blocked: bool) {
    eventually("the end agrees to sleep", || {
        assert_eq!(end.poll().unwrap(), None);
        end.flush();
        (end.arm(blocked) && !end.take_news()).then_some(())
    });
}

/// The next message or error, sleeping whenever there is none.
fn await_message(end: &mut End) -> ucs::Result<Message> {
    eventually("a frame arrives", || {
        let outcome = end.receive().transpose();
        if outcome.is_none() {
            let blocked = !end.flush();
            end.sleep(blocked);
        }
        outcome
    })
}

fn an_end_with_a_frame_to_receive_is_not_left_asleep(subject: &Subject) {
    let mut link = Link::new(subject);
    let messages: Vec<_> = (0..6).map(|number| Message::new(number, number * 100)).collect();
    messages.iter().for_each(|message| link.near().send(message));
    for message in messages {
        // The edge is spent, so only the answer of `arm` can save the receiver.
        link.far().take_news();
        link.far().sleep(false);
        assert_eq!(await_message(link.far()).unwrap(), message);
    }
}

fn a_frame_wakes_an_armed_end(subject: &Subject) {
    let mut link = Link::new(subject);
    for len in [0, 8, 3000, 8] {
        put_to_sleep(link.far(), false);
        link.near().send(&Message::new(len, len));
        link.far().await_news();
        link.far().channel.disarm();
        assert_eq!(link.far().next(), Message::new(len, len));
    }
}

fn a_hang_up_wakes_an_armed_end(subject: &Subject) {
    let (near, mut far) = Link::new(subject).split();
    put_to_sleep(&mut far, false);
    drop(near);
    far.await_news();
    assert!(await_message(&mut far).is_err());
    assert!(!far.channel.arm(false), "there is an error to receive");
}

fn a_hang_up_behind_a_frame_is_not_slept_through(subject: &Subject) {
    let (mut near, mut far) = Link::new(subject).split();
    near.send(&Message::new(0, 8));
    drop(near);
    far.take_news();
    assert_eq!(await_message(&mut far).unwrap(), Message::new(0, 8));
    far.sleep(false);
    assert!(await_message(&mut far).is_err());
}

/// Fills the channel until its sender is blocked and asleep, and returns how many frames it took.
fn block(end: &mut End, len: usize) -> usize {
    let mut count = 0;
    eventually("the blocked end agrees to sleep", || {
        count += end.fill(len).len();
        (end.arm(true) && !end.take_news()).then_some(count)
    })
}

fn room_wakes_a_blocked_end(subject: &Subject) {
    for len in [100, subject.attributes.max_frame] {
        let (mut near, mut far) = Link::new(subject).split();
        for _ in 0..block(&mut near, len) - near.held() {
            far.next();
        }
        assert_eq!(far.poll().unwrap(), None);
        near.await_news();
    }
}

fn a_hang_up_wakes_a_blocked_end(subject: &Subject) {
    let (mut near, far) = Link::new(subject).split();
    block(&mut near, 5000);
    drop(far);
    near.await_news();
    assert!(await_message(&mut near).is_err());
    assert!(near.flush(), "the held frames leave for nowhere");
}

fn two_threads_that_sleep_at_every_chance_keep_talking(subject: &Subject) {
    let (near, far) = Link::new(subject).split();
    // Both sides replay one script: they take turns, mostly with one frame, at times with a flood.
    let talk = |mut end: End, side: usize| {
        let mut random = Random::new(9);
        for turn in 0..1000 {
            let flood = turn % 201 == 200;
            let (count, most) = if flood { (300, subject.attributes.max_frame) } else { (1, 200) };
            for number in 0..count {
                let message = Message::new(number, random.up_to(most.min(100_000)));
                if turn % 2 != side {
                    assert_eq!(await_message(&mut end).unwrap(), message);
                    continue;
                }
                while end.offer(&message, Way::Prefix(0)) == Sent::Full {
                    end.flush();
                    end.sleep(true);
                }
            }
            while !end.flush() {
                end.sleep(true);
            }
        }
        end
    };
    thread::scope(|scope| {
        let threads = [scope.spawn(|| talk(near, 0)), scope.spawn(|| talk(far, 1))];
        threads.map(|thread| thread.join().unwrap())
    });
}
