//! Reads a TOML file, and turns a position in it into a line and key for error messages.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::Read;
use std::marker::PhantomData;
use std::path::Path;
use std::str::FromStr;

use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, Visitor};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::plan::Located;

const MAX_LEN: u64 = 1 << 20;

pub struct Source {
    name: String,
    text: String,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, String> {
        let (name, mut text) = (path.display().to_string(), String::new());
        match File::open(path).and_then(|file| file.take(MAX_LEN + 1).read_to_string(&mut text)) {
            Ok(len) if len as u64 > MAX_LEN => Err(format!("{name} is past the limit of 1 MiB")),
            Ok(_) => Ok(Self::new(name, text)),
            Err(error) => Err(format!("cannot read {name}: {error}")),
        }
    }

    pub fn new(name: String, text: String) -> Self {
        Self { name, text }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, String> {
        toml::from_str(&self.text).map_err(|error| {
            let problem =
                error.message().replacen(" field `", " key `", 1).replace(char::is_control, " ");
            match error.span() {
                Some(span) if span.end > 0 => format!("{}: {problem}", self.place(span.start)),
                _ => format!("{}: {problem}", self.name),
            }
        })
    }

    pub fn locate<T, U>(&self, at: &Spanned<T>, value: U) -> Located<U> {
        Located { value, place: self.place(at.span().start) }
    }

    pub fn error_at<T>(&self, at: &Spanned<T>, problem: impl Display) -> String {
        self.locate(at, ()).error_at(problem)
    }

    fn place(&self, offset: usize) -> String {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let line = before.matches('\n').count();
        // A file that does not parse has no tree to search, so take the key from the start of the
        // line.
        let key = match DeTable::parse(&self.text) {
            Ok(table) => key_in(table.get_ref(), offset),
            Err(_) => self
                .text
                .lines()
                .nth(line)
                .and_then(|line| line.split_once('='))
                .map(|(key, _)| key.to_owned())
                .filter(|key| !key.contains('#')),
        };
        let key = key.map(|key| format!(", key `{:.60}`", key.trim().escape_debug().to_string()));
        format!("{}, line {}{}", self.name, line + 1, key.unwrap_or_default())
    }
}

/// The dotted key of the innermost key or value at `offset`.
fn key_in(table: &DeTable<'_>, offset: usize) -> Option<String> {
    fn below(value: &Spanned<DeValue<'_>>, offset: usize) -> Option<String> {
        let inner = match value.get_ref() {
            DeValue::Table(table) => key_in(table, offset).map(|key| format!(".{key}")),
            DeValue::Array(items) => items.iter().find_map(|item| below(item, offset)),
            _ => None,
        };
        inner.or_else(|| value.span().contains(&offset).then(String::new))
    }
    table.iter().find_map(|(key, value)| {
        let rest = below(value, offset).or_else(|| key.span().contains(&offset).then(String::new));
        rest.map(|rest| format!("{}{rest}", key.get_ref()))
    })
}

/// A TOML string or integer, parsed in the same way as the value of a flag.
#[derive(Clone, Copy)]
pub struct Text<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextVisitor(PhantomData)).map(Self)
    }
}

struct TextVisitor<T>(PhantomData<T>);

impl<T: FromStr<Err: Display>> Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a whole number or a string")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}
