//! An open connection's link with each protocol's state on it, and the one decoder of its frames.

use ucs::slab::Key;
use ucs::{Error, Result};

use super::Parts;
use crate::link::{Link, cost};
use crate::proto::eager::{Eager, Late};
use crate::proto::pipelined::{self, Pipelined};
use crate::proto::{Body, Message, Origin, rendezvous};
use crate::request::{Flags, Sending, State};
use crate::rma::{Initiator, Target};
use crate::tag::Arrival;
use crate::wire::{self, Class, Frame, Kind, Offer, Piece, header, malformed};

const TAGGED: u32 = header(Kind::Eager, Class::Tag as u8, 0, 0).code;
const ACTIVE: u16 = header(Kind::Eager, Class::Active as u8, 0, 0).code as u16;

/// How far a link has come towards its orderly end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Parting {
    No,
    /// It says `Bye` or `Gone` once it is idle.
    Wanted,
    /// It has said `Bye`, and starts nothing. If that is refused it may want to part `again`.
    Asked {
        again: bool,
    },
}

pub(super) struct Open {
    pub link: Link,
    pub eager: Eager,
    pub late: Late,
    pub pipelined: Pipelined,
    pub initiator: Initiator,
    pub target: Target,
    pub parting: Parting,
    /// Whether it has said `Gone`.
    pub is_gone: bool,
}

/// What is left to do for a frame, where the decoder leaves it to the connection.
pub(super) enum Decoded<'a> {
    Tagged(Arrival),
    /// Its handler must be lent it.
    Lent,
    /// Its handler may have ended a transfer, or sent something.
    Handled,
    /// It is a whole message that nobody waited for, with its class, word and prefix.
    Message(Box<(Class, u64, Vec<u8>, Message)>),
    /// It is the next bytes of a stream, which were admitted at this cost.
    Stream(Frame<'a>, usize),
    Parting(Frame<'a>),
}

impl Open {
    pub fn new(link: Link, parting: Parting) -> Self {
        let (eager, late, pipelined, initiator, target) = Default::default();
        Self { link, eager, late, pipelined, initiator, target, parting, is_gone: false }
    }

    /// Whether nothing waits for the channel.
    pub fn is_drained(&self) -> bool {
        self.link.is_drained() && !self.pipelined.has_pushes()
    }

    /// Whether a piece is a whole tagged message, with no credit due for it.
    #[inline(always)]
    pub fn is_usual(&self, piece: &Piece) -> bool {
        piece.header.code == TAGGED
            && piece.more == 0
            && matches!(self.eager, Eager::BetweenFrames)
            && self.link.flow().window().is_quiet_after(cost(Class::Tag, piece.bytes.len()))
    }

    /// Takes the first piece of an eager, tagged message.
    #[inline(always)]
    pub fn on_tagged(&mut self, piece: Piece, parts: &mut Parts) -> Result<Arrival> {
        let (Self { link, eager, .. }, Piece { header, bytes, more }) = (self, piece);
        parts.tags.on_eager((link, eager), &mut parts.requests, header.word, (bytes, more))
    }

    /// Hands a frame to its protocol. An error means that it breaks the protocol.
    #[inline(always)]
    pub fn decode<'a>(
        &mut self,
        piece @ Piece { header, bytes, more }: Piece<'a>,
        (parts, refusal): (&mut Parts, &mut Option<Error>),
        may_lend: bool,
    ) -> Result<Decoded<'a>> {
        if let Eager::BetweenFrames = self.eager {
            if header.code == TAGGED {
                return self.on_tagged(piece, parts).map(Decoded::Tagged);
            }
            // A handler must not overtake anything that is due.
            let is_clear = parts.loan.is_none() && parts.requests.due().is_empty();
            if may_lend && header.code as u16 == ACTIVE && more == 0 && is_clear {
                parts.loan = parts.actives.loan(self.link.connection(), Frame::new(piece)?);
                if parts.loan.is_some() {
                    self.link
                        .admit(cost(Class::Active, bytes.len()))
                        .inspect_err(|_| parts.loan = None)?;
                    self.link.set_lent(true);
                    return Ok(Decoded::Lent);
                }
            }
        }
        self.decode_other(piece, parts, refusal)
    }

    #[inline(never)]
    fn decode_other<'a>(
        &mut self,
        piece: Piece<'a>,
        parts: &mut Parts,
        refusal: &mut Option<Error>,
    ) -> Result<Decoded<'a>> {
        let Self { link, eager, late, pipelined, initiator, target, .. } = self;
        let (requests, regions) = (&mut parts.requests, parts.resources.regions());
        if let Eager::InPieces(into) = *eager {
            eager.take(link, requests, into, (piece.bytes, piece.more));
            return Ok(Decoded::Handled);
        }
        let frame @ Frame { detail, word, prefix, body, more, .. } = Frame::new(piece)?;
        let whole =
            |class, message| Decoded::Message(Box::new((class, word, prefix.to_vec(), message)));
        match frame.kind {
            Kind::Eager => match wire::decode(detail)? {
                Class::Put => {
                    let into = target.on_eager_put((link, requests, regions), frame)?;
                    eager.take(link, requests, into, (body, more));
                }
                // A stream has no use for the bounds of a frame, so each piece stands alone.
                Class::Stream => {
                    let len = piece.bytes.len();
                    let cost = if more == 0 { cost(Class::Stream, len) } else { len };
                    return link.admit(cost).map(|()| Decoded::Stream(frame, cost));
                }
                class @ (Class::Active | Class::Late) => {
                    link.admit(cost(class, piece.bytes.len() + more))?;
                    if let Some(message) =
                        eager.keep(link, requests, (class, word, prefix), (body, more))
                    {
                        return Ok(whole(class, message));
                    }
                }
                Class::Tag | Class::Reply => return Err(malformed()),
            },
            Kind::Offer => match (wire::decode(detail)?, Offer::read(body, &link.peer().label)?) {
                (class, offer) if offer.is_enclosed() && class != Class::Tag => {
                    return Err(malformed());
                }
                (Class::Put, offer) => {
                    Target::on_offered_put((link, requests, regions), prefix, offer)?
                }
                (Class::Reply, offer) => rendezvous::on_reply(link, requests, word, offer)?,
                (Class::Late, _) => return Err(malformed()),
                (class, offer) => {
                    // One whose data could not be read names no transfer.
                    if offer.id != 0 {
                        link.offers().add(offer.id);
                    }
                    let cost = if offer.is_enclosed() { cost(class, offer.len) } else { 0 };
                    link.admit(cost)?;
                    return Ok(whole(class, Message::new(link, cost, Body::Offered(offer.into()))));
                }
            },
            Kind::Await => rendezvous::on_await(link, requests, frame)?,
            Kind::Pull => pipelined.on_pull(link, requests, frame)?,
            Kind::Data => pipelined::on_data(link, requests, frame)?,
            Kind::End => self.on_end(frame, parts, refusal)?,
            Kind::Cancel => {
                let mut waiting = parts.tags.withdraw(link.connection(), word);
                let mut origin = Origin { link: Some(link), budget: &parts.budget };
                waiting.iter_mut().for_each(|message| origin.release(message));
                rendezvous::on_cancel(link, requests, frame, waiting.is_some());
            }
            Kind::Put => Target::on_short_put((link, requests, regions), frame)?,
            Kind::Get => Target::on_get((link, requests, regions), pipelined, frame)?,
            Kind::Atomic => target.on_atomic((link, requests, regions), frame)?,
            Kind::Flush => target.on_flush(link, word),
            Kind::Map => Target::on_map(link, &parts.resources, frame)?,
            Kind::Mapped => initiator.on_mapped(link, requests, frame)?,
            Kind::Notice => link.on_notice(frame)?,
            Kind::Credit => {
                let are_stuck = || late.oldest(requests).is_some();
                link.touch();
                link.with_flow(|flow, peer| {
                    flow.on_credit((frame, peer), are_stuck, &mut parts.reactor)
                })?
            }
            Kind::Want => {
                link.touch();
                link.with_flow(|flow, _| flow.on_want(frame))?;
                parts.relief.note(link, &mut parts.reactor);
            }
            Kind::Ring => link.tally().note_ring(),
            Kind::Bye | Kind::Stay | Kind::Gone => return Ok(Decoded::Parting(frame)),
        }
        Ok(Decoded::Handled)
    }

    fn on_end(
        &mut self,
        mut frame: Frame,
        Parts { requests, .. }: &mut Parts,
        refusal: &mut Option<Error>,
    ) -> Result<()> {
        let failure = (frame.detail != 0).then(|| {
            let code = frame.prefix.read::<i64>().ok();
            wire::decode_error(frame.detail, &frame.body.to_vec(), &self.link.peer().label)
                .with_number(code)
        });
        if frame.word == 0 {
            refusal.get_or_insert(failure.ok_or_else(malformed)?);
        } else if let Some((id, transfer)) = requests.named_by(self.link.connection(), frame.word) {
            if transfer.state() != State::Sending(Sending::Asked) || !transfer.has(Flags::FLUSH) {
                return rendezvous::on_end(&mut self.link, requests, id, failure);
            }
            self.initiator.order().on_confirmed(&mut self.link, requests, id, refusal);
        }
        Ok(())
    }

    /// Whether `Gone` has left. It tells the peer how many of its writes were done.
    pub fn say_gone(&mut self) -> bool {
        let unfinished: Option<Key> =
            if let Eager::InPieces(into) = self.eager { into } else { None };
        let gone = header(Kind::Gone, 0, 0, self.target.done(unfinished));
        self.is_gone = self.is_gone || self.link.send_copy(gone, &[]);
        self.link.flush();
        self.is_gone && !self.link.holds_frames()
    }

    /// Notes that it should part once it is idle.
    pub fn want_to_part(&mut self) {
        self.parting = match self.parting {
            Parting::Asked { .. } => Parting::Asked { again: true },
            _ => Parting::Wanted,
        };
    }

    pub fn is_parting(&self) -> bool {
        matches!(self.parting, Parting::Asked { .. })
    }
}
