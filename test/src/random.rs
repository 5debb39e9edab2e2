//! Seeded numbers that are the same on every machine and with every version of every dependency, so
//! that a failing seed can be replayed.

/// The `len` bytes that belong to `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    Random::new(seed).bytes(len)
}

/// The SplitMix64 generator.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// The sequence that belongs to `seed`.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Any number.
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let word = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    }

    /// A number from zero to `most`.
    pub fn up_to(&mut self, most: usize) -> usize {
        ((u128::from(self.word()) * (most as u128 + 1)) >> 64) as usize
    }

    /// Whether something happens that does so once in `times`.
    pub fn once_in(&mut self, times: usize) -> bool {
        self.up_to(times - 1) == 0
    }

    /// `len` bytes in which a stretch that is lost, repeated or moved shows.
    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        // Repeating a prime number of bytes is quick even in an unoptimised build.
        let period: Vec<u8> = (0..len.min(1021)).map(|_| self.word() as u8).collect();
        let mut bytes = period.repeat(len.div_ceil(1021));
        bytes.truncate(len);
        bytes
    }
}
