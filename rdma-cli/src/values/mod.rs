//! One parser for each kind of value that people type. Every command uses these, so a spelling
//! that works in one works in all. Each ignores white space around the value.

pub mod address;
pub mod guid;
pub mod size;
#[cfg(test)]
mod tests;
pub mod time;

/// Reads a whole number in decimal, or in hex after `0x`.
pub fn number(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    text.strip_prefix("0x").map_or(text.parse(), |hex| u64::from_str_radix(hex, 16)).ok()
}

/// Splits a quantity into its number, and its unit in lower case.
fn split_unit(text: &str) -> (&str, String) {
    let text = text.trim();
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    (number.trim_end(), unit.to_lowercase())
}
