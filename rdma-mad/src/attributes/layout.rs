//! The macros that turn a table of fields into a type, its getters and its query.
//!
//! A row reads `name: Type = BYTE, WIDTH`, or `BYTE + BIT` for a field that starts inside a byte.
//! `=> COMPONENT` (or a range of them) adds a setter to the record's query, which takes the type
//! after `as` where that differs from the getter's. `hex` or `id` after the width names the method
//! of `Value` that changes how the field is shown.

use std::fmt;
use std::ops::RangeInclusive;

use super::field::Value;
use crate::error::{Error, Result};

/// What every attribute has. Outside the crate it cannot be named, which seals `Record`.
pub trait Attribute: Sized {
    const ID: u16;
    const NAME: &str;
    const LEN: usize;

    fn parse(bytes: &[u8]) -> Result<Self>;
    fn fields(&self) -> Vec<(&'static str, Value)>;
}

/// Returns the first `N` bytes. Whatever follows an attribute is padding.
pub(super) fn leading<const N: usize>(name: &str, bytes: &[u8]) -> Result<[u8; N]> {
    bytes.first_chunk().copied().ok_or_else(|| {
        Error::malformed(format!("a {name} has {N} bytes, but this one has {}", bytes.len()))
    })
}

pub(super) fn tabulate(attribute: &impl Attribute, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let mut fields = attribute.fields();
    fields.retain(|&(name, _)| name != "reserved");
    let width = fields.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let lines: Vec<_> =
        fields.iter().map(|(name, value)| format!("{name:width$}  {value:?}")).collect();
    f.write_str(&lines.join("\n"))
}

/// The component mask that has the bits of these components set.
pub(super) const fn mask(components: RangeInclusive<u32>) -> u64 {
    (2 << *components.end()) - (1 << *components.start())
}

macro_rules! bits {
    ($byte:literal $(+ $bit:literal)?, $width:literal $(, after $base:literal)?) => {
        $crate::attributes::field::Bits { start: ($byte $(+ $base)?) * 8 $(+ $bit)?, width: $width }
    };
}

macro_rules! getters {
    ($name:ident, $base:literal, $list:ident, {$(
        $(#[$doc:meta])*
        $field:ident: $type:ty = $byte:literal $(+ $bit:literal)?, $width:literal $($style:ident)?
        $(=> $first:literal $(..= $last:literal)? $(as $input:ty)?)?;
    )*}) => {
        impl $name {
            $(
                $(#[$doc])*
                pub fn $field(&self) -> $type {
                    let bits = bits!($byte $(+ $bit)?, $width, after $base);
                    $crate::attributes::field::Decode::decode(&self.0, bits)
                }
            )*

            fn $list(&self) -> Vec<(&'static str, $crate::attributes::field::Value)> {
                use $crate::attributes::field::Decode;
                vec![$((stringify!($field), self.$field().to_value()$(.$style())?)),*]
            }
        }
    };
}

macro_rules! setters {
    ($name:ident, $base:literal, {$(
        $(#[$doc:meta])*
        $field:ident: $type:ty = $byte:literal $(+ $bit:literal)?, $width:literal $($style:ident)?
        $(=> $first:literal $(..= $last:literal)? $(as $input:ty)?)?;
    )*}) => {
        impl $crate::attributes::Query<$name> {$(
            setters!(
                @one $(#[$doc])* $field, bits!($byte $(+ $bit)?, $width, after $base),
                [$($($input,)?)? $type], [$($first $(, $last)?)?]
            );
        )*}
    };
    (@one $(#[$doc:meta])* $field:ident, $bits:expr, $types:tt, []) => {};
    (@one $(#[$doc:meta])* $field:ident, $bits:expr, $types:tt, [$only:literal]) => {
        setters!(@one $(#[$doc])* $field, $bits, $types, [$only, $only]);
    };
    (
        @one $(#[$doc:meta])* $field:ident, $bits:expr, [$input:ty $(, $output:ty)?],
        [$first:literal, $last:literal]
    ) => {
        $(#[$doc])*
        pub fn $field(self, value: $input) -> Self {
            let components = $crate::attributes::layout::mask($first..=$last);
            self.set(stringify!($field), $bits, components, &value)
        }
    };
}

/// Declares an attribute. `within Record at BYTE` gives its fields to a record that embeds it, and
/// `+ embedded_fields` marks that record.
macro_rules! attribute {
    (
        $(#[$doc:meta])*
        $name:ident, id $id:literal, $len:literal bytes $(+ $embedded:ident)?
        $(within $record:ident at $base:literal)?, $fields:tt
    ) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, Hash)]
        pub struct $name([u8; $len]);

        impl $name {
            /// Parses the wire format, and ignores any bytes after it.
            ///
            /// # Errors
            ///
            /// Fails with [`Protocol`](crate::ErrorKind::Protocol) if `bytes` is too short.
            pub fn from_bytes(bytes: &[u8]) -> $crate::Result<Self> {
                $crate::attributes::layout::leading(stringify!($name), bytes).map(Self)
            }

            /// The wire format.
            pub fn as_bytes(&self) -> &[u8] {
                &self.0
            }
        }

        getters!($name, 0, own_fields, $fields);
        attribute!(@embed $fields $($record $base)?);

        impl $crate::attributes::Attribute for $name {
            const ID: u16 = $id;
            const NAME: &str = stringify!($name);
            const LEN: usize = $len;

            fn parse(bytes: &[u8]) -> $crate::Result<Self> {
                Self::from_bytes(bytes)
            }

            fn fields(&self) -> Vec<(&'static str, $crate::attributes::field::Value)> {
                [self.own_fields() $(, self.$embedded())?].into_iter().flatten().collect()
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let mut output = f.debug_struct(stringify!($name));
                for (name, value) in $crate::attributes::Attribute::fields(self) {
                    output.field(name, &value);
                }
                output.finish()
            }
        }

        /// Prints a line for each field. The text is safe for a terminal.
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                $crate::attributes::layout::tabulate(self, f)
            }
        }

        impl AsRef<[u8]> for $name {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        #[cfg(feature = "serde")]
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_map($crate::attributes::Attribute::fields(self))
            }
        }
    };
    (@embed $fields:tt) => {};
    (@embed $fields:tt $record:ident $base:literal) => {
        getters!($record, $base, embedded_fields, $fields);
        setters!($record, $base, $fields);
    };
}

/// Declares an attribute that the subnet administrator can be asked for.
macro_rules! record {
    (
        $(#[$doc:meta])*
        $name:ident, id $id:literal, $len:literal bytes $(+ $embedded:ident)?, $fields:tt
    ) => {
        attribute!($(#[$doc])* $name, id $id, $len bytes $(+ $embedded)?, $fields);
        setters!($name, 0, $fields);

        impl $crate::attributes::Record for $name {}

        impl $name {
            /// A query with no component set, which matches every record.
            pub fn query() -> $crate::attributes::Query<Self> {
                $crate::attributes::Query::default()
            }
        }
    };
}
