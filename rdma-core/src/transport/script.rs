//! A fuzzer's bytes, read as the choices of a test.

/// Zeros follow once the bytes have run out.
pub(super) struct Script<'a>(pub &'a [u8]);

impl Script<'_> {
    /// The size of the fuzzed engines' packets, and twice that of their records.
    pub const UNIT: usize = 256;

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()].clone()
    }

    /// Returns a number that is usually small, or near a multiple of the unit, or near the maximum.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            small @ ..0x80 => small.into(),
            units @ ..0xc0 => u64::from(units & 7) * Self::UNIT as u64 + u64::from(units >> 3 & 7),
            below @ ..0xe0 => !u64::from(below & 0x1f),
            _ => u64::from_be_bytes(std::array::from_fn(|_| self.byte())),
        }
    }
}
