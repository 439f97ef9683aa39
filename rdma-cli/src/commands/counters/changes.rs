//! What changed between two readings of the counters, and how fast.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::read::{Counter, Reading, Sweep, error_counters};

const BYTES_PER_WORD: f64 = 4.0;

#[derive(Serialize)]
#[serde(transparent)]
pub struct Changes<'a> {
    ports: Vec<Change<'a>>,
    #[serde(skip)]
    out_of: usize,
    #[serde(skip)]
    errors_only: bool,
    /// The time since the first reading.
    #[serde(skip)]
    elapsed: Duration,
}

#[derive(Serialize)]
struct Change<'a> {
    #[serde(flatten)]
    reading: &'a Reading<'a>,
    seconds: f64,
    /// By how much each counter rose, if it did.
    changes: BTreeMap<&'static str, u64>,
    /// The error counters that have stopped at their largest value, and so hide new errors.
    saturated: Vec<&'static str>,
    transmit_bytes_per_s: Option<f64>,
    receive_bytes_per_s: Option<f64>,
}

impl<'a> Changes<'a> {
    pub fn between(
        earlier: &Sweep<'_>,
        later: &'a Sweep<'a>,
        errors_only: bool,
        elapsed: Duration,
    ) -> Self {
        let ports = (later.readings.iter()).filter_map(|(key, reading)| {
            Change::between(earlier.readings.get(key)?, reading, errors_only)
        });
        Self { ports: ports.collect(), out_of: later.answered, errors_only, elapsed }
    }
}

impl<'a> Change<'a> {
    fn between(earlier: &Reading<'_>, later: &'a Reading<'a>, errors_only: bool) -> Option<Self> {
        let errors = error_counters(&later.counters);
        let saturated: Vec<_> = errors
            .iter()
            .filter(|(_, value, limit)| value == limit)
            .map(|counter| counter.0)
            .collect();
        let mut changes: BTreeMap<_, _> =
            rises(&error_counters(&earlier.counters), &errors).collect();
        let has_errors = !changes.is_empty() || !saturated.is_empty();
        let traffic = traffic_counters(later);
        changes.extend(rises(&traffic_counters(earlier), &traffic));

        let seconds = (later.time - earlier.time).as_secs_f64();
        // A counter that has stopped gives no rate.
        let [transmit_bytes_per_s, receive_bytes_per_s] =
            [traffic[0], traffic[1]].map(|(name, value, limit)| {
                let words = changes.get(name).copied().unwrap_or(0);
                (value < limit).then(|| words as f64 * BYTES_PER_WORD / seconds)
            });
        (has_errors || !errors_only && !changes.is_empty()).then_some(Self {
            reading: later,
            seconds,
            changes,
            saturated,
            transmit_bytes_per_s,
            receive_bytes_per_s,
        })
    }
}

/// The counters of traffic, in 64 bits if the port has those. The two of data come first.
fn traffic_counters(Reading { counters, extended, .. }: &Reading<'_>) -> [Counter; 5] {
    macro_rules! widest {
        ($name:ident) => {
            match extended {
                Some(extended) => (stringify!($name), extended.$name(), u64::MAX),
                None => (stringify!($name), counters.$name().into(), u32::MAX.into()),
            }
        };
    }
    [
        widest!(transmit_words),
        widest!(receive_words),
        widest!(transmit_packets),
        widest!(receive_packets),
        ("transmit_wait", counters.transmit_wait().into(), u32::MAX.into()),
    ]
}

/// Counters do not wrap, so one that fell was reset, and has risen from zero since.
fn rises(earlier: &[Counter], later: &[Counter]) -> impl Iterator<Item = (&'static str, u64)> {
    let rise = |(before, after): (&Counter, &Counter)| {
        (after.0, after.1.checked_sub(before.1).unwrap_or(after.1))
    };
    earlier.iter().zip(later).map(rise).filter(|&(_, rise)| rise > 0)
}

impl fmt::Display for Changes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for change in &self.ports {
            let [sent, received] =
                [change.transmit_bytes_per_s, change.receive_bytes_per_s].map(|rate| {
                    rate.map_or_else(|| "?".to_owned(), |bytes| format!("{:.3}", bytes * 8e-9))
                });
            writeln!(f, "{}\n  {sent} Gb/s out, {received} Gb/s in", change.reading.target)?;
            for (name, &rise) in &change.changes {
                writeln!(f, "  {name} +{rise} ({:.1} a second)", rise as f64 / change.seconds)?;
            }
            for name in &change.saturated {
                writeln!(f, "  {name} has stopped at its largest value")?;
            }
        }
        let (seconds, count) = (self.elapsed.as_secs_f64(), self.ports.len());
        let finding = if self.errors_only { "have new errors" } else { "changed" };
        let is_saturated = self.ports.iter().any(|port| !port.saturated.is_empty());
        let caveat = if is_saturated { ", or cannot count more" } else { "" };
        writeln!(f, "after {seconds:.1} s, {count} of {} ports {finding}{caveat}", self.out_of)
    }
}
