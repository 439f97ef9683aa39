//! Lengths of time.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::split_unit;

/// What a number without a unit means. Each flag keeps the meaning with which it was released.
#[derive(Clone, Copy)]
pub enum Bare {
    Seconds,
    Milliseconds,
}

/// Reads a time such as `200ms`, `1.5s` or `2min`, which must lie in a range of seconds.
pub fn parse(text: &str, bare: Bare, range: RangeInclusive<f64>) -> Result<Duration, String> {
    let (digits, unit) = split_unit(text);
    let (first, last) = (range.start(), range.end());
    let advice = format!("give from {first} to {last} seconds, written like 2.5s or 200ms");
    let count: f64 = digits.parse().map_err(|_| format!("{text:?} is not a time; {advice}"))?;
    let seconds = match (unit.as_str(), bare) {
        ("us" | "µs" | "μs" | "usec", _) => count / 1e6,
        ("ms" | "msec", _) | ("", Bare::Milliseconds) => count / 1e3,
        ("s" | "sec", _) | ("", Bare::Seconds) => count,
        ("m" | "min", _) => count * 60.0,
        ("h", _) => count * 3600.0,
        _ => return Err(format!("{unit:?} is not a unit of time; use us, ms, s, min or h")),
    };
    if !range.contains(&seconds) {
        return Err(format!("{seconds} seconds is out of range; {advice}"));
    }
    Ok(Duration::from_secs_f64(seconds.abs()))
}

/// How long to do something: from a millisecond to a day, and in seconds unless it has a unit.
pub fn period(text: &str) -> Result<Duration, String> {
    parse(text, Bare::Seconds, 0.001..=86_400.0)
}

/// How long to wait for a peer: from a millisecond to an hour, and in seconds unless it has a unit.
pub fn timeout(text: &str) -> Result<Duration, String> {
    parse(text, Bare::Seconds, 0.001..=3600.0)
}
