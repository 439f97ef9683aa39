//! Omni-Path's 24-bit local identifiers.

use std::fmt;
use std::str::FromStr;

use super::parse_number;
use crate::error::{Error, Result};

/// The 24-bit address of an Omni-Path port or multicast group. The default, zero, addresses
/// nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExtendedLid(u32);

impl ExtendedLid {
    const MAX: u32 = 0xff_ffff;

    /// The LID with this value.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `value` does not fit in 24
    /// bits.
    pub fn new(value: u32) -> Result<Self> {
        Self::checked(Some(value.into()), value)
    }

    /// The LID in the low 24 bits of `word`.
    pub const fn from_low_bits(word: u32) -> Self {
        Self(word & Self::MAX)
    }

    /// The value.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// Whether this is a multicast LID. Those start at 0xf00000.
    pub const fn is_multicast(self) -> bool {
        self.0 >= 0xf0_0000
    }

    /// Whether a port can have this LID: it is neither zero nor multicast.
    pub const fn is_unicast(self) -> bool {
        self.0 != 0 && !self.is_multicast()
    }

    fn checked(value: Option<u64>, given: impl fmt::Debug) -> Result<Self> {
        let value = value.filter(|&value| value <= Self::MAX.into());
        value.map(|value| Self(value as u32)).ok_or_else(|| {
            let max = Self::MAX;
            Error::invalid(format!("{given:?} is not a LID; write 0 to {max}, or hex after 0x"))
        })
    }
}

impl FromStr for ExtendedLid {
    type Err = Error;

    /// Reads decimal, or hex after `0x`.
    fn from_str(text: &str) -> Result<Self> {
        Self::checked(parse_number(text), text)
    }
}

/// Prints a unicast LID in decimal, and a multicast LID in hex.
impl fmt::Display for ExtendedLid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_multicast() { write!(f, "{:#x}", self.0) } else { self.0.fmt(f) }
    }
}
