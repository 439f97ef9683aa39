//! Names that other nodes chose.

use std::fmt::{self, Write};

use super::field::{Bits, Decode, Value};
use super::{Attribute, layout};
use crate::error::Result;

/// A node description or a service name: up to 64 bytes that anybody on the fabric may have set.
///
/// `Display` is safe for a terminal: it escapes control characters, backslashes and bytes that are
/// not UTF-8.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Text([u8; 64]);

impl Text {
    fn new(mut bytes: [u8; 64]) -> Self {
        // Firmware leaves old text behind the terminator, which must not affect equality.
        if let Some(end) = bytes.iter().position(|&byte| byte == 0) {
            bytes[end..].fill(0);
        }
        Self(bytes)
    }

    /// The bytes before the first NUL, unescaped.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    /// The text, unescaped, with U+FFFD for bytes that are not UTF-8.
    pub fn to_string_lossy(&self) -> String {
        String::from_utf8_lossy(self.as_bytes()).into_owned()
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut escaped = String::new();
        for chunk in self.as_bytes().utf8_chunks() {
            for character in chunk.valid().chars() {
                match character {
                    '"' | '\'' => escaped.push(character),
                    _ => escaped.extend(character.escape_debug()),
                }
            }
            write!(escaped, "{}", chunk.invalid().escape_ascii())?;
        }
        f.pad(&escaped)
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Text({self})")
    }
}

impl AsRef<[u8]> for Text {
    fn as_ref(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl Decode for Text {
    fn decode(bytes: &[u8], bits: Bits) -> Self {
        Self::new(std::array::from_fn(|i| bytes[bits.bytes().start + i]))
    }

    fn to_value(&self) -> Value {
        Value::Text(self.to_string_lossy())
    }
}

/// On its own, it is the NodeDescription attribute (14.2.5.2).
impl Attribute for Text {
    const ID: u16 = 0x10;
    const NAME: &str = "NodeDescription";
    const LEN: usize = 64;

    fn parse(bytes: &[u8]) -> Result<Self> {
        layout::leading(Self::NAME, bytes).map(Self::new)
    }

    fn fields(&self) -> Vec<(&'static str, Value)> {
        vec![("description", self.to_value())]
    }
}
