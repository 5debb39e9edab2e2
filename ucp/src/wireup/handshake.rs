//! The messages that open a connection, and the proofs in them. It does no I/O.
//!
//! ```text
//! dialler                                  acceptor
//!   Hello (who, nonce, a seal)   ------->
//!                               <-------  Challenge (nonce, the acceptor's proof)
//!   the dialler's proof          ------->
//!                               <-------  one byte: a Verdict
//! ```
//!
//! A proof is a keyed hash, under the acceptor's secret, of the side's role and all that was said, so
//! the secret never travels and nothing can be replayed. A listener's client first sends a [`Knock`],
//! and learns from the [`Admission`] an address whose secret is good for its own ticket alone.
//!
//! The seal is such a hash of the hello alone, which tells a peer from a stranger at once. On a Unix socket the kernel
//! says which process listens, and the seal covers that. A hello that was sealed for the acceptor's own process has
//! been seen by nobody else, so it is proof enough: the challenge then carries the verdict, and ends the handshake.

use ucs::{Result, error};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::address::{Address, Secret};
use crate::wire::{Profile, VERSION};

/// The most bytes that a client may attach to its request to connect.
pub const MAX_PRIVATE_DATA: usize = 1024;

pub type Greeting = [u8; 4];
pub type Proof = [u8; 32];

/// Every message but a proof and a verdict starts with this.
pub const GREETING: Greeting = [b'U', b'C', b'H', VERSION];
/// What an acceptor says instead, as it hangs up, when it has no room for another connection.
pub const REFUSAL: Greeting = *b"UCF!";
/// What it says when a caller has been too slow, and is welcome to call again.
pub const TOO_SLOW: Greeting = *b"UCS!";

pub fn check_greeting(greeting: &Greeting) -> Result<()> {
    match *greeting {
        GREETING => Ok(()),
        REFUSAL => Err(error!(
            OutOfResources,
            "it is out of descriptors or memory; raise `ulimit -n` or `ulimit -v` there"
        )),
        TOO_SLOW => Err(error!(InUse, "it had no place for so slow a caller")),
        [b'U', b'C', b'H', version] => Err(error!(
            InvalidAddress,
            "it speaks version {version} of UCR, and this process {VERSION}"
        )),
        _ => Err(error!(Protocol, "it does not speak UCR")),
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Hello {
    pub greeting: Greeting,
    /// Zero, unless a listener admitted the dialler.
    pub ticket: u64,
    pub nonce: [u8; 16],
    pub profile: Profile,
    /// The process that the kernel says is being called, or zero.
    pub callee: u32,
    pub seal: Proof,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Challenge {
    pub greeting: Greeting,
    pub nonce: [u8; 16],
    pub profile: Profile,
    /// Zero asks for the dialler's proof.
    pub verdict: u8,
    pub proof: Proof,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Accepted = 1,
    /// The acceptor has, or is about to have, another connection to the dialler.
    Busy,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Knock {
    pub greeting: Greeting,
    pub len: u16,
    pub data: [u8; MAX_PRIVATE_DATA],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Admission {
    pub greeting: Greeting,
    /// Zero for a rejection.
    pub ticket: u64,
    pub address: [u8; Address::MAX_LEN],
}

fn digest(secret: &Secret, role: &str, parts: &[&[u8]]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new_keyed(&blake3::derive_key("UCR handshake", secret));
    hasher.update(role.as_bytes());
    parts.iter().for_each(|part| _ = hasher.update(part));
    hasher.finalize()
}

/// The secret of the client that holds `ticket`; the worker's own for no ticket.
pub fn secret_for(secret: &Secret, ticket: u64) -> Secret {
    if ticket == 0 {
        return *secret;
    }
    let derived = digest(secret, "ticket", &[ticket.as_bytes()]);
    std::array::from_fn(|index| derived.as_bytes()[index])
}

impl Hello {
    pub fn new(
        secret: &Secret,
        (ticket, callee): (u64, u32),
        nonce: [u8; 16],
        profile: Profile,
    ) -> Self {
        let unsealed =
            Self { greeting: GREETING, ticket, nonce, profile, callee, seal: Proof::default() };
        Self { seal: unsealed.seal_by(secret).into(), ..unsealed }
    }

    fn seal_by(&self, secret: &Secret) -> blake3::Hash {
        digest(secret, "hello", &[Self { seal: Proof::default(), ..*self }.as_bytes()])
    }

    pub fn is_sealed_by(&self, secret: &Secret) -> bool {
        self.seal_by(secret) == self.seal
    }

    /// The name of the connection that it asks for.
    pub fn name(&self) -> u64 {
        if self.ticket != 0 { self.ticket } else { self.profile.id }
    }
}

impl Challenge {
    pub fn new(
        (secret, hello): (&Secret, &Hello),
        nonce: [u8; 16],
        profile: Profile,
        verdict: Option<Verdict>,
    ) -> Self {
        let (verdict, proof) = (verdict.map_or(0, |it| it as u8), Proof::default());
        let unsigned = Self { greeting: GREETING, nonce, profile, verdict, proof };
        Self { proof: unsigned.proof_by("acceptor", secret, hello).into(), ..unsigned }
    }

    /// Comparing the result takes the same time wherever it differs.
    fn proof_by(&self, role: &str, secret: &Secret, hello: &Hello) -> blake3::Hash {
        digest(
            secret,
            role,
            &[hello.as_bytes(), &self.nonce, self.profile.as_bytes(), &[self.verdict]],
        )
    }

    /// The dialler's proof, if this comes from the worker at `address`.
    pub fn answer(&self, address: &Address, hello: &Hello) -> Result<Proof> {
        if self.profile.id != address.id {
            return Err(error!(Unreachable, "another worker listens there"));
        }
        if self.proof_by("acceptor", &address.secret, hello) != self.proof {
            return Err(error!(Unreachable, "it does not share the secret in the worker address"));
        }
        Ok(self.proof_by("dialler", &address.secret, hello).into())
    }

    pub fn is_answered_by(&self, proof: &Proof, secret: &Secret, hello: &Hello) -> bool {
        self.proof_by("dialler", secret, hello) == *proof
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn only_the_secret_and_a_fresh_exchange_prove_anything() {
        let address = Address {
            id: 0,
            secret: [1; 16],
            kernel: 0,
            network: 0,
            local: false,
            identity: Default::default(),
            sockets: vec![],
        };
        let (hello, profile) = (Hello::new_zeroed(), Profile::new_zeroed());
        let challenge = Challenge::new((&address.secret, &hello), [2; 16], profile, None);
        let proof = challenge.answer(&address, &hello).unwrap();
        assert!(challenge.is_answered_by(&proof, &address.secret, &hello));

        assert!(!challenge.is_answered_by(&challenge.proof, &address.secret, &hello), "reflected");
        let later = Challenge::new((&address.secret, &hello), [3; 16], profile, None);
        assert!(!later.is_answered_by(&proof, &address.secret, &hello), "replayed");
        assert!(
            !challenge.is_answered_by(&proof, &address.secret, &Hello { ticket: 5, ..hello }),
            "altered"
        );
        assert!(Challenge { verdict: 1, ..challenge }.answer(&address, &hello).is_err());
        assert!(challenge.answer(&Address { secret: [4; 16], ..address }, &hello).is_err());
    }

    #[test]
    fn a_seal_holds_for_one_secret_and_one_callee() {
        let hello = Hello::new(&[1; 16], (0, 7), [2; 16], Profile::new_zeroed());
        assert!(hello.is_sealed_by(&[1; 16]) && !hello.is_sealed_by(&[3; 16]));
        assert!(!Hello { callee: 8, ..hello }.is_sealed_by(&[1; 16]));
    }
}
