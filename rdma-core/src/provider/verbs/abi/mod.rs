//! The part of the libibverbs and librdmacm ABI that is used. Names are C's, and `check`
//! compares every size, offset and constant with the C headers.

#![allow(non_camel_case_types)]

/// Declares structs, and for the test the C assertions on them. A `whole` struct is one that this
/// crate allocates; of a `start` it allocates only the start, of a `prefix` it reads only that, and
/// of a `suffix` only what comes just before the C struct's `context`. Fields that start with `_`
/// are filler, and `as` gives a field's C path where that differs.
macro_rules! structs {
    ($($extent:ident $name:ident { $($field:ident $(as $path:literal)?: $type:ty,)* })*) => {
        $(structs!(@declare $extent $name { $($field: $type,)* });)*

        #[cfg(test)]
        pub(super) fn layout_assertions() -> Vec<String> {
            let mut all = Vec::new();
            $(
                let name = concat!("struct ", stringify!($name));
                if stringify!($extent) == "whole" {
                    all.push(format!("sizeof({name}) == {}", size_of::<$name>()));
                }
                $(
                    let path = [$($path,)? stringify!($field)][0];
                    if !path.starts_with('_') {
                        let offset = std::mem::offset_of!($name, $field);
                        let start = match stringify!($extent) {
                            "suffix" => format!("offsetof({name}, context) - {}", size_of::<$name>()),
                            _ => "0".to_owned(),
                        };
                        all.push(format!("offsetof({name}, {path}) == {start} + {offset}"));
                        all.push(format!("sizeof((({name} *)0)->{path}) == {}", size_of::<$type>()));
                    }
                )*
            )*
            all
        }
    };
    (@declare prefix $name:ident { $($field:ident: $type:ty,)* }) => {
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)* }
    };
    (@declare $copied:ident $name:ident { $($field:ident: $type:ty,)* }) => {
        #[derive(Clone, Copy, FromZeros)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)* }
    };
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(super) fn constant_assertions() -> Vec<String> {
            vec![$($(format!("{} == {}", stringify!($name), $name),)*)*]
        }
    };
}

#[cfg(test)]
mod check;
mod constants;
mod extensions;
mod objects;

pub use constants::*;
pub use extensions::*;
pub use objects::*;
