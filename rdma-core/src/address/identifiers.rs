//! GIDs, GUIDs and LIDs, read in the forms that the usual tools print.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use crate::error::{Error, Result};

/// A port's 128-bit global identifier. On RoCE v2 it is one of the port's IP addresses.
#[doc(alias("ibv_gid"))]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Gid([u8; 16]);

impl Gid {
    /// The GID with these bytes, in network order.
    pub const fn new(octets: [u8; 16]) -> Self {
        Self(octets)
    }

    /// The bytes, in network order.
    pub const fn octets(self) -> [u8; 16] {
        self.0
    }

    /// The IP address that this GID stands for on RoCE v2.
    pub fn to_ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }
}

impl From<IpAddr> for Gid {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self(address.to_ipv6_mapped().octets()),
            IpAddr::V6(address) => Self(address.octets()),
        }
    }
}

impl FromStr for Gid {
    type Err = Error;

    /// Reads a GID written as an IPv6 address, or an IPv4 address. It may be followed by the
    /// prefix length that `ip address` prints, or the RoCE version that `ibv_devinfo` does.
    fn from_str(text: &str) -> Result<Self> {
        let is_remark = |rest: &str| {
            matches!(rest.to_ascii_lowercase().as_str(), "," | ", roce v1" | ", roce v2")
                || rest
                    .strip_prefix('/')
                    .and_then(|len| parse_digits(len, 10))
                    .is_some_and(|len| len <= 128)
        };
        let trimmed = text.trim();
        let end = trimmed.find([',', '/']).filter(|&at| is_remark(&trimmed[at..]));
        trimmed[..end.unwrap_or(trimmed.len())].parse::<IpAddr>().map(Self::from).map_err(|_| {
            Error::invalid(format!("{text:?} is not a GID; write it like fe80::1 or 192.0.2.1"))
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

/// The 64-bit identifier of a node or port. Displays as `0x` and 16 hex digits.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Guid(u64);

impl Guid {
    /// The GUID with this value.
    pub const fn new(value: u64) -> Self {
        Self(value)
    }

    /// The value.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl FromStr for Guid {
    type Err = Error;

    /// Reads `0x2c90300a1b2c3`, `0002:c903:00a1:b2c3`, `00:02:c9:03:00:a1:b2:c3` or 16 bare hex
    /// digits. Shorter bare digits are refused: they could be decimal.
    fn from_str(text: &str) -> Result<Self> {
        let trimmed = text.trim();
        let groups_of = |width| {
            trimmed.split(':').all(|group| group.len() == width)
                && trimmed.split(':').count() * width == 16
        };
        let digits = match strip_hex_prefix(trimmed) {
            Some(digits) => Some(digits.to_owned()),
            None => [2, 4, 16].into_iter().any(groups_of).then(|| trimmed.replace(':', "")),
        };
        digits.and_then(|digits| parse_digits(&digits, 16)).map(Self).ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not a GUID; write it in hex, like 0x0002c90300a1b2c3 or \
                 0002:c903:00a1:b2c3"
            ))
        })
    }
}

impl fmt::Display for Guid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:#018x}", self.0))
    }
}

/// An InfiniBand port's 16-bit address within its subnet. Displays in decimal.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lid(u16);

impl Lid {
    /// The LID with this value.
    pub const fn new(value: u16) -> Self {
        Self(value)
    }

    /// The value.
    pub const fn get(self) -> u16 {
        self.0
    }
}

impl FromStr for Lid {
    type Err = Error;

    /// Reads decimal, or hex after `0x`.
    fn from_str(text: &str) -> Result<Self> {
        parse_number(text).and_then(|value| u16::try_from(value).ok()).map(Self).ok_or_else(|| {
            Error::invalid(format!("{text:?} is not a LID; write 0 to 65535, or hex after 0x"))
        })
    }
}

impl fmt::Display for Lid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

macro_rules! debug_as_display {
    ($($name:ident),*) => {$(
        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, concat!(stringify!($name), "({})"), self)
            }
        }
    )*};
}
debug_as_display!(Gid, Guid, Lid);

/// Decimal, or hex after `0x`.
pub(crate) fn parse_number(text: &str) -> Option<u64> {
    let trimmed = text.trim();
    match strip_hex_prefix(trimmed) {
        Some(digits) => parse_digits(digits, 16),
        None => parse_digits(trimmed, 10),
    }
}

fn strip_hex_prefix(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

fn parse_digits(digits: &str, radix: u32) -> Option<u64> {
    u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gid_reads_the_same_in_every_tools_spelling() {
        let expected = Gid::from(IpAddr::from([192, 0, 2, 10]));
        for text in [
            "192.0.2.10",
            "::FFFF:192.0.2.10",
            "0000:0000:0000:0000:0000:ffff:c000:020a\n",
            "192.0.2.10/24",
            "::ffff:192.0.2.10, RoCE v2",
        ] {
            assert_eq!(text.parse::<Gid>().unwrap(), expected, "{text}");
        }
        assert_eq!(expected.to_string(), "::ffff:192.0.2.10");
        for text in ["192.0.2", "192.0.2.10/", "192.0.2.10/129", "192.0.2.10,192.0.2.11"] {
            assert!(text.parse::<Gid>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_guid_reads_the_same_in_every_tools_spelling() {
        for text in [
            "0x0002c90300a1b2c3",
            "0X2C90300A1B2C3",
            "0002:c903:00a1:b2c3\r\n",
            "00:02:C9:03:00:A1:B2:C3",
            "0002c90300a1b2c3",
        ] {
            assert_eq!(text.parse::<Guid>().unwrap().get(), 0x0002_c903_00a1_b2c3, "{text}");
        }
        for text in ["", "0x", "100001", "0x+1", "2:c903:a1:b2c3", "0x10002c90300a1b2c3"] {
            assert!(text.parse::<Guid>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_lid_is_decimal_or_prefixed_hex() {
        assert_eq!("26".parse::<Lid>().unwrap(), "0X1a".parse().unwrap());
        assert!("65536".parse::<Lid>().is_err());
        assert!("1a".parse::<Lid>().is_err());
    }
}
