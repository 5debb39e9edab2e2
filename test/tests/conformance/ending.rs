//! How a channel ends: closed in order, dropped, or left by its peer.

use ucs::{ErrorKind, Span};
use uct::Sent;

use crate::eventually;
use crate::link::{End, Link, Message, Way};
use crate::subject::Subject;

crate::cases! {
    an_idle_channel_closes_without_its_peer: Channel;
    a_hang_up_is_reported_after_every_frame_and_for_good: Channel, TwoEnds;
    a_close_with_unread_input_loses_no_output: Channel, TwoEnds;
    two_ends_with_unread_input_can_close_together: Channel, TwoEnds;
    a_close_ends_when_the_peer_goes: Channel, TwoEnds;
    a_broken_channel_sends_to_nowhere_and_still_delivers: Channel, TwoEnds;
    a_sender_that_goes_midway_delivers_no_wrong_frame: Channel, TwoEnds;
}

fn close(mut end: End) {
    eventually("the close is ready", || end.channel.close().is_ready().then_some(()));
}

/// Fills the channel with none held, letting `far` read as little as that takes. Returns the
/// messages that are on their way.
fn load(near: &mut End, far: &mut End) -> Vec<Message> {
    let (mut sent, mut received) = (near.fill(5000), 0);
    eventually("every frame has left", || {
        let done = near.flush();
        received += usize::from(!done && far.poll().unwrap().is_some());
        done.then(|| sent.split_off(received))
    })
}

fn an_idle_channel_closes_without_its_peer(subject: &Subject) {
    let mut link = Link::new(subject);
    link.pass(Message::new(0, 100), Way::Prefix(0));
    eventually("the close is ready", || link.near().channel.close().is_ready().then_some(()));
}

fn a_hang_up_is_reported_after_every_frame_and_for_good(subject: &Subject) {
    for count in [0, 1, 10] {
        let (mut near, mut far) = Link::new(subject).split();
        let sent: Vec<_> = (0..count).map(|number| Message::new(number, 1000)).collect();
        sent.iter().for_each(|message| near.send(message));
        close(near);
        let (arrived, cause) = far.rest();
        assert_eq!((arrived, cause.kind()), (sent, ErrorKind::PeerLost));
        for _ in 0..3 {
            assert_eq!(far.poll().unwrap_err().kind(), ErrorKind::PeerLost);
        }
    }
}

fn a_close_with_unread_input_loses_no_output(subject: &Subject) {
    let (mut near, mut far) = Link::new(subject).split();
    let sent = load(&mut near, &mut far);
    far.send(&Message::new(0, 100));
    let (mut near, mut arrived) = (Some(near), Vec::new());
    let cause = eventually("the channel ends", || {
        near.take_if(|near| near.channel.close().is_ready());
        // The peer does not know of the close, and goes on talking.
        let _ = far.offer(&Message::new(0, 10), Way::Prefix(0));
        far.flush();
        far.poll().map(|message| arrived.extend(message)).err()
    });
    assert_eq!((arrived.len(), cause.kind()), (sent.len(), ErrorKind::PeerLost), "{cause}");
    assert_eq!(arrived, sent);
}

fn two_ends_with_unread_input_can_close_together(subject: &Subject) {
    let (mut near, mut far) = Link::new(subject).split();
    load(&mut near, &mut far);
    load(&mut far, &mut near);
    let mut open = vec![near, far];
    eventually("both closes are ready", || {
        open.retain_mut(|end| end.channel.close().is_pending());
        open.is_empty().then_some(())
    });
}

fn a_close_ends_when_the_peer_goes(subject: &Subject) {
    let (mut near, mut far) = Link::new(subject).split();
    load(&mut near, &mut far);
    drop(far);
    close(near);
}

fn a_broken_channel_sends_to_nowhere_and_still_delivers(subject: &Subject) {
    let (mut near, mut far) = Link::new(subject).split();
    let farewell = Message::new(3, 2000);
    far.send(&farewell);
    close(far);
    // More than any channel stores, so the break is met by sending before anything is read.
    let message = Message::new(0, subject.attributes.max_frame);
    for _ in 0..(16 << 20) / message.bytes.len() {
        eventually("a frame is accepted", || {
            near.take_news();
            near.flush();
            (near.offer(&message, Way::Prefix(0)) != Sent::Full).then_some(())
        });
    }
    let (arrived, cause) = near.rest();
    assert_eq!((arrived, cause.kind()), (vec![farewell], ErrorKind::PeerLost));
    for way in [Way::Prefix(10), Way::InPlace(10)].repeat(200) {
        assert_eq!(near.offer(&Message::new(0, 5000), way), Sent::Left);
    }
    // SAFETY: there is no payload to read.
    assert_eq!(unsafe { near.channel.send(message.header, &[], Span::EMPTY) }, Sent::Left);
    assert!(near.flush());
    close(near);
}

fn a_sender_that_goes_midway_delivers_no_wrong_frame(subject: &Subject) {
    let (mut near, mut far) = Link::new(subject).split();
    far.landing = usize::MAX;
    let sent = near.fill(subject.attributes.max_frame);
    drop(near);
    let (arrived, cause) = far.rest();
    assert_eq!((&arrived[..], cause.kind()), (&sent[..arrived.len()], ErrorKind::PeerLost));
}
