//! Medians of alternating runs, as the rows of a Markdown table.

const ROUNDS: usize = 5;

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

/// Runs each in turn, round after round, so that a slow spell hits all alike.
pub fn medians(probes: &[&Probe]) -> Vec<f64> {
    let mut samples = vec![Vec::new(); probes.len()];
    for _ in 0..ROUNDS {
        samples.iter_mut().zip(probes).for_each(|(samples, probe)| samples.push(probe()));
    }
    let median =
        |mut samples: Vec<f64>| *samples.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1;
    samples.into_iter().map(median).collect()
}

pub fn heading() {
    println!("\n| Case | Ours | Baseline | Ratio | Target |\n|---|---|---|---|---|");
}

/// Each baseline has a name, and perhaps a target for the ratio: an upper bound where the unit is
/// a time, and a lower one where it is a rate.
pub fn compare(case: &str, unit: Unit, ours: Probe, baselines: &[(&str, Probe, Option<f64>)]) {
    let probes: Vec<_> =
        [&ours].into_iter().chain(baselines.iter().map(|baseline| &baseline.1)).collect();
    let times = medians(&probes);
    let is_time = matches!(unit, Unit::Nanoseconds | Unit::Microseconds);
    let mut lead = format!("{case} | {}", unit.show(times[0]));
    for (&(name, _, target), &time) in baselines.iter().zip(&times[1..]) {
        let ratio = if is_time { times[0] / time } else { time / times[0] };
        let verdict = target.map_or(String::new(), |target| {
            let (bound, is_met) =
                if is_time { ("≤", ratio <= target) } else { ("≥", ratio >= target) };
            format!("{bound} {target}: {}", if is_met { "met" } else { "**missed**" })
        });
        println!("| {lead} | {name}, {} | {ratio:.2} | {verdict} |", unit.show(time));
        lead = "|".to_owned();
    }
}
