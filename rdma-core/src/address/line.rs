//! The text that addresses travel as: a format's name, then `key=value` pairs, between commas.

use std::collections::HashMap;

use super::LinkLayer;
use crate::error::{Error, Result};

const MAX_LEN: usize = 1024;

pub(super) struct Line<'a> {
    /// What the line stands for.
    what: &'static str,
    fields: HashMap<&'a str, &'a str>,
}

impl<'a> Line<'a> {
    pub fn split(text: &'a str, format: &str, what: &'static str) -> Result<Self> {
        let mut line = Self { what, fields: HashMap::new() };
        if text.len() > MAX_LEN {
            return Err(line.malformed(format!("it is longer than {MAX_LEN} bytes")));
        }
        let mut parts = text.trim_start_matches('\u{feff}').split(',').map(str::trim);
        if parts.next() != Some(format) {
            return Err(line.malformed(format!("it does not start with `{format},`")));
        }
        for part in parts {
            let (key, value) = (part.split_once('='))
                .ok_or_else(|| line.malformed(format!("{part:?} is not of the form key=value")))?;
            if line.fields.insert(key.trim(), value.trim()).is_some() {
                return Err(line.malformed(format!("{key:?} is given twice")));
            }
        }
        Ok(line)
    }

    pub fn get<T>(&self, key: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let value =
            self.fields.get(key).ok_or_else(|| self.malformed(format!("`{key}` is missing")))?;
        parse(value).ok_or_else(|| self.malformed(format!("{value:?} is not a valid `{key}`")))
    }

    /// A queue pair's or a packet's number, which has 24 bits.
    pub fn number(&self, key: &str) -> Result<u32> {
        self.get(key, |text| text.parse().ok().filter(|&number| number < 1 << 24))
    }

    pub fn optional<T>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        self.fields.contains_key(key).then(|| self.get(key, parse)).transpose()
    }

    pub fn udp_port(&self) -> Result<Option<u16>> {
        self.optional("udp", |text| text.parse().ok().filter(|&port| port != 0))
    }

    pub fn link_layer(&self) -> Result<LinkLayer> {
        let layers = [LinkLayer::Ethernet, LinkLayer::InfiniBand, LinkLayer::Unspecified];
        self.get("link", |text| {
            layers.into_iter().find(|layer| layer.to_string().eq_ignore_ascii_case(text))
        })
    }

    fn malformed(&self, problem: String) -> Error {
        Error::invalid(format!("malformed {}: {problem}", self.what))
    }
}

/// Serialises a type as the string that it displays and parses.
macro_rules! serde_as_text {
    ($name:ty) => {
        #[cfg(feature = "serde")]
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(super) use serde_as_text;
