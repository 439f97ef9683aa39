//! Omni-Path's addresses.

use std::fmt;
use std::str::FromStr;

use crate::address::parse_number;
use crate::{Error, Result};

/// The 24-bit address of a port or a multicast group. The default, zero, is nobody's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ExtendedLid(u32);

impl ExtendedLid {
    const MAX: u32 = 0xff_ffff;

    /// The LID with this value, which is below 2²⁴.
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

    /// Whether it names a group, as those from 0xf00000 do.
    pub const fn is_multicast(self) -> bool {
        self.0 >= 0xf0_0000
    }

    /// Whether a port can have it.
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

/// Decimal, and a group's in hex.
impl fmt::Display for ExtendedLid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_multicast() { write!(f, "{:#x}", self.0) } else { self.0.fmt(f) }
    }
}
