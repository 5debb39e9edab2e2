//! What is particular to this channel: its memory, and peers that leave early or misbehave.

use socket2::{Domain, SockAddr};
use ucs::ErrorKind;

use super::*;

fn sockets() -> (Socket, Socket) {
    let listener = Socket::new(Domain::UNIX).unwrap();
    // An empty name asks the kernel for an unused one.
    listener.bind(&SockAddr::unix("").unwrap()).unwrap();
    listener.listen(1).unwrap();
    (Socket::dial(&listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

fn pair() -> (Rings, Rings) {
    let (near, far) = sockets();
    (Rings::new(near, false).unwrap(), Rings::new(far, false).unwrap())
}

fn send(end: &mut Rings, bytes: &[u8]) -> Sent {
    // SAFETY: the payload is a slice, and no frame is ever held.
    unsafe { end.send(Header::default(), &[], bytes.into()) }
}

fn receive(end: &mut Rings) -> Result<Option<Vec<u8>>, ErrorKind> {
    let frame = end.receive().map_err(|error| error.kind())?;
    // SAFETY: the frame is on loan.
    Ok(frame.map(|frame| unsafe { frame.payload.to_vec() }))
}

fn resident_pages(end: &Rings) -> usize {
    let mut pages = vec![0; ring::SIZE / page_size()];
    // SAFETY: the vector has a byte for each page of the mapping.
    let status = unsafe {
        libc::mincore(end.outgoing.span().address.cast(), ring::SIZE, pages.as_mut_ptr())
    };
    assert_eq!(status, 0);
    pages.iter().filter(|&&page| page & 1 == 1).count()
}

#[test]
fn frames_outlive_a_sender_that_left_before_the_receiver_opened_its_end() {
    let (near, far) = sockets();
    // Unread input makes the close a reset.
    near.write(&[0], None).unwrap();
    let mut sender = Rings::new(far, false).unwrap();
    assert_eq!(send(&mut sender, &[5; 3000]), Sent::Left);
    drop(sender);
    let mut receiver = Rings::new(near, false).unwrap();
    assert_eq!(receive(&mut receiver), Ok(Some(vec![5; 3000])));
    assert_eq!(receive(&mut receiver), Err(ErrorKind::PeerLost));
    assert!((0..1000).all(|_| send(&mut receiver, &[0; 3000]) == Sent::Left));
}

#[test]
fn pages_are_given_back_only_once_they_have_been_read() {
    let (mut sender, mut receiver) = pair();
    let mut now = Instant::now();
    for round in 1..4 {
        let frame = vec![round; 1000];
        let sent = (0..).take_while(|_| send(&mut sender, &frame) == Sent::Left).count();
        for _ in 0..3 {
            now = sender.trim(now).expect("unread frames keep their pages");
        }
        assert!(resident_pages(&sender) > 1);
        assert!((0..sent).all(|_| receive(&mut receiver) == Ok(Some(frame.clone()))));
        assert!(receiver.arm(false));
        assert_eq!(sender.trim(now), None);
        assert_eq!(resident_pages(&sender), 1);
    }
}

#[test]
fn a_corrupt_frame_breaks_the_channel_at_both_ends() {
    let (mut sender, mut receiver) = pair();
    assert_eq!(send(&mut sender, b"sound"), Sent::Left);
    sender.writer.commit(Header::default(), 4000, 0, &sender.doorbell);
    assert_eq!(send(&mut sender, b"too late"), Sent::Left);
    assert_eq!(receive(&mut receiver), Ok(Some(b"sound".to_vec())));
    assert!((0..2).all(|_| receive(&mut receiver) == Err(ErrorKind::Protocol)));
    sender.notified();
    assert_eq!(receive(&mut sender), Err(ErrorKind::PeerLost));
}

#[test]
fn a_ring_that_is_too_small_is_refused() {
    let (near, far) = sockets();
    far.write(&[0], Some(create_shared("small", 4096).unwrap().as_fd())).unwrap();
    assert_eq!(receive(&mut Rings::new(near, false).unwrap()), Err(ErrorKind::Protocol));
}

#[test]
fn descriptors_that_are_never_taken_do_not_pile_up() {
    let (mut sender, mut receiver) = pair();
    let file = create_shared("passed", 0).unwrap();
    for _ in 0..600 {
        sender.send_descriptor(file.as_fd()).unwrap();
        receiver.notified();
    }
    assert_eq!(receive(&mut receiver), Err(ErrorKind::Protocol));
}
