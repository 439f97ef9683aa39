//! Reading and writing big-endian fields that need not start or end on a byte.

use std::fmt;
use std::ops::Range;

use rdma_core::{Gid, Guid, Lid, Mtu, PortState};

/// Where a field lies, in bits from the top of the first byte.
#[derive(Clone, Copy)]
pub(super) struct Bits {
    pub start: usize,
    pub width: usize,
}

impl Bits {
    /// The bytes that the field touches.
    pub fn bytes(self) -> Range<usize> {
        self.start / 8..(self.start + self.width).div_ceil(8)
    }

    pub fn max(self) -> u128 {
        u128::MAX >> (128 - self.width)
    }

    fn shift(self) -> usize {
        self.bytes().end * 8 - self.start - self.width
    }

    fn word(self, bytes: &[u8]) -> u128 {
        bytes[self.bytes()].iter().fold(0, |word, &byte| word << 8 | u128::from(byte))
    }

    pub fn read(self, bytes: &[u8]) -> u128 {
        self.word(bytes) >> self.shift() & self.max()
    }

    pub fn write(self, bytes: &mut [u8], value: u128) {
        let word = self.word(bytes) & !(self.max() << self.shift()) | value << self.shift();
        bytes[self.bytes()].copy_from_slice(&word.to_be_bytes()[16 - self.bytes().len()..]);
    }
}

/// A field as `Debug` and `Serialize` show it.
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(untagged))]
pub enum Value {
    Absent,
    Flag(bool),
    Number(u64),
    Hex(u64),
    /// An identifier or a name that this crate formatted, which needs no escaping.
    Word(String),
    /// Text from the fabric, which must be escaped.
    Text(String),
    List(Vec<Value>),
}

impl Value {
    /// Shows a key or a mask in hex. It stays a number in JSON.
    pub(super) fn hex(self) -> Self {
        match self {
            Self::Number(number) => Self::Hex(number),
            other => other,
        }
    }

    /// Makes a 64-bit identifier a string, because many JSON readers would round so large a number.
    pub(super) fn id(self) -> Self {
        match self {
            Self::Number(number) => Self::Word(format!("{number:#018x}")),
            Self::List(values) => Self::List(values.into_iter().map(Self::id).collect()),
            other => other,
        }
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("None"),
            Self::Flag(flag) => flag.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Hex(number) => write!(f, "{number:#x}"),
            Self::Word(word) => f.write_str(word),
            Self::Text(text) => text.fmt(f),
            Self::List(values) => values.fmt(f),
        }
    }
}

/// A type that a getter returns. Every bit pattern must give a value.
pub(super) trait Decode {
    fn decode(bytes: &[u8], bits: Bits) -> Self;
    fn to_value(&self) -> Value;
}

/// A type that a setter takes.
pub(super) trait Encode: fmt::Debug {
    fn encode(&self) -> u128;
}

/// Implements both traits for a type of at most 128 bits.
macro_rules! scalar {
    ($type:ty, $decode:expr, $encode:expr, $to_value:expr) => {
        impl Decode for $type {
            fn decode(bytes: &[u8], bits: Bits) -> Self {
                ($decode as fn(u128) -> Self)(bits.read(bytes))
            }

            fn to_value(&self) -> Value {
                ($to_value as fn(Self) -> Value)(*self)
            }
        }

        impl Encode for $type {
            fn encode(&self) -> u128 {
                ($encode as fn(Self) -> u128)(*self)
            }
        }
    };
}
pub(super) use scalar;

pub(super) fn number(value: impl Into<u64>) -> Value {
    Value::Number(value.into())
}

pub(super) fn word(value: impl fmt::Display) -> Value {
    Value::Word(value.to_string())
}

scalar!(bool, |bits| bits != 0, u128::from, Value::Flag);
scalar!(u8, |bits| bits as u8, u128::from, number);
scalar!(u16, |bits| bits as u16, u128::from, number);
scalar!(u32, |bits| bits as u32, u128::from, number);
scalar!(u64, |bits| bits as u64, u128::from, number);
scalar!(Lid, |bits| Lid::new(bits as u16), |lid| lid.get().into(), |lid| number(lid.get()));
scalar!(PortState, |bits| PortState::from_code(bits as u8), |state| state.code().into(), word);
scalar!(Guid, |bits| Guid::new(bits as u64), |guid| guid.get().into(), word);
scalar!(Gid, |bits| Gid::new(bits.to_be_bytes()), |gid| u128::from_be_bytes(gid.octets()), word);

/// The value's bits in a byte whose top two bits are a selector.
pub(super) const BELOW_SELECTOR: u8 = 0x3f;

impl Decode for Option<Mtu> {
    fn decode(bytes: &[u8], bits: Bits) -> Self {
        Mtu::from_code(u8::decode(bytes, bits) & BELOW_SELECTOR)
    }

    fn to_value(&self) -> Value {
        self.map_or(Value::Absent, |mtu| number(mtu.bytes() as u64))
    }
}

impl Encode for Mtu {
    fn encode(&self) -> u128 {
        self.code().into()
    }
}

impl<T: Decode, const N: usize> Decode for [T; N] {
    fn decode(bytes: &[u8], bits: Bits) -> Self {
        let width = bits.width / N;
        std::array::from_fn(|i| T::decode(bytes, Bits { start: bits.start + i * width, width }))
    }

    fn to_value(&self) -> Value {
        Value::List(self.iter().map(T::to_value).collect())
    }
}

/// This is correct only for arrays that fill exactly 128 bits.
impl<T: Encode, const N: usize> Encode for [T; N] {
    fn encode(&self) -> u128 {
        self.iter().fold(0, |word, item| word << (128 / N) | item.encode())
    }
}
