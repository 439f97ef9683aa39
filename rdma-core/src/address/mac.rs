//! Ethernet addresses, read in the forms that the usual tools print.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// A 48-bit Ethernet address. Displays as `ip link` prints it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Mac([u8; 6]);

impl Mac {
    /// `ff:ff:ff:ff:ff:ff`.
    pub const BROADCAST: Self = Self([0xff; 6]);

    /// The address with these bytes, in the order in which a frame has them.
    pub const fn new(octets: [u8; 6]) -> Self {
        Self(octets)
    }

    /// The bytes, in the order in which a frame has them.
    pub const fn octets(self) -> [u8; 6] {
        self.0
    }

    /// Whether it names a group. The broadcast address does.
    pub const fn is_multicast(self) -> bool {
        self.0[0] & 1 != 0
    }

    /// Whether it is locally administered, and so holds no vendor's prefix.
    pub const fn is_local(self) -> bool {
        self.0[0] & 2 != 0
    }
}

impl FromStr for Mac {
    type Err = Error;

    /// Reads `00:02:c9:0a:1b:2c`, `0:2:c9:a:1b:2c`, `00-02-C9-0A-1B-2C`, `0002.c90a.1b2c`, or 12
    /// hex digits with or without `0x`.
    fn from_str(text: &str) -> Result<Self> {
        let trimmed = text.trim().to_ascii_lowercase();
        let grouped = |text: &str, separator: char, count: usize, shortest: usize| {
            let width = 12 / count;
            let push = |value: u64, group: &str| {
                let fits = (shortest..=width).contains(&group.len()) && !group.starts_with('+');
                Some(value << (4 * width) | u64::from_str_radix(group, 16).ok().filter(|_| fits)?)
            };
            text.split(separator)
                .try_fold(0, push)
                .filter(|_| text.split(separator).count() == count)
        };
        let value = grouped(&trimmed, ':', 6, 1)
            .or_else(|| grouped(&trimmed, '-', 6, 2))
            .or_else(|| grouped(&trimmed, '.', 3, 4))
            .or_else(|| grouped(trimmed.strip_prefix("0x").unwrap_or(&trimmed), ':', 1, 12));
        let [_, _, octets @ ..] = value.map(u64::to_be_bytes).ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not a MAC address; write it like 00:02:c9:0a:1b:2c"
            ))
        })?;
        Ok(Self(octets))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.map(|octet| format!("{octet:02x}")).join(":"))
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mac({self})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mac_reads_the_same_in_every_tools_spelling() {
        let expected = Mac::new([0, 2, 0xc9, 0x0a, 0x1b, 0x2c]);
        for text in [
            "00:02:c9:0a:1b:2c\r\n",
            "0:2:C9:A:1B:2C",
            "00-02-C9-0A-1B-2C",
            "0002.c90a.1b2c",
            "0002c90a1b2c",
            "0X0002C90A1B2C",
        ] {
            assert_eq!(text.parse::<Mac>().unwrap(), expected, "{text}");
        }
        assert_eq!(expected.to_string(), "00:02:c9:0a:1b:2c");
    }

    #[test]
    fn what_is_not_six_bytes_is_refused() {
        for text in [
            "",
            "00:02:c9:0a:1b",
            "00:02:c9:0a:1b:",
            "00:02:c9:03:00:a1:b2:c3",
            "00:02:c9-0a:1b:2c",
            "00:02:c9:0a:1b:+c",
            "000:2:c9:0a:1b:2c",
            "2c90a1b2c",
            "00:02:c9:0a:1b:é",
        ] {
            assert!(text.parse::<Mac>().is_err(), "{text}");
        }
    }
}
