//! Medians of alternating runs, as the rows of a Markdown table.

use std::time::{Duration, Instant};

use rdma_benches::{median, quartiles};

/// A comparison has at least this many rounds, and goes on for at least this long. A shared
/// machine's speed changes within a second, so many short runs tell more than a few long ones.
const LEAST_ROUNDS: usize = 7;
const LEAST_TIME: Duration = Duration::from_secs(15);

/// Runs a program once, and gives its nanoseconds for one operation.
pub type Probe = Box<dyn Fn() -> f64>;

#[derive(Clone, Copy)]
pub enum Unit {
    Nanoseconds,
    Microseconds,
    Messages,
    /// Of operations of this size.
    Bytes(usize),
}

impl Unit {
    fn show(self, nanoseconds: f64) -> String {
        match self {
            Self::Nanoseconds => format!("{nanoseconds:.0} ns"),
            Self::Microseconds => format!("{:.1} µs", nanoseconds / 1e3),
            Self::Messages => format!("{:.2} M/s", 1e3 / nanoseconds),
            Self::Bytes(size) => format!("{:.2} GB/s", size as f64 / nanoseconds),
        }
    }
}

/// Runs each in turn, round after round, so that a slow spell hits all alike. Gives each one's times.
pub fn alternate(probes: &[&Probe]) -> Vec<Vec<f64>> {
    let (mut samples, start) = (vec![Vec::new(); probes.len()], Instant::now());
    while samples[0].len() < LEAST_ROUNDS || start.elapsed() < LEAST_TIME {
        samples.iter_mut().zip(probes).for_each(|(samples, probe)| samples.push(probe()));
    }
    samples
}

pub fn heading() {
    println!("\n| Case | Ours | Baseline | Ratio (middle half) | Target |\n|---|---|---|---|---|");
}

/// Each baseline has a name, and perhaps a target for the ratio: an upper bound where the unit is
/// a time, and a lower one where it is a rate. The ratio is taken within each round.
pub fn compare(case: &str, unit: Unit, ours: Probe, baselines: &[(&str, Probe, Option<f64>)]) {
    let probes: Vec<_> =
        [&ours].into_iter().chain(baselines.iter().map(|baseline| &baseline.1)).collect();
    let times = alternate(&probes);
    let is_time = matches!(unit, Unit::Nanoseconds | Unit::Microseconds);
    let mut lead = format!("{case} | {}", unit.show(median(&times[0])));
    for (&(name, _, target), theirs) in baselines.iter().zip(&times[1..]) {
        let divide = |(ours, theirs)| if is_time { ours / theirs } else { theirs / ours };
        let [low, ratio, high] = quartiles(times[0].iter().zip(theirs).map(divide));
        let verdict = target.map_or(String::new(), |target| {
            let (bound, is_met) =
                if is_time { ("≤", ratio <= target) } else { ("≥", ratio >= target) };
            format!("{bound} {target}: {}", if is_met { "met" } else { "**missed**" })
        });
        let theirs = unit.show(median(theirs));
        println!("| {lead} | {name}, {theirs} | {ratio:.2} ({low:.2}–{high:.2}) | {verdict} |");
        lead = "|".to_owned();
    }
}
