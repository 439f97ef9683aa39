//! Medians of alternating runs, as the rows of a Markdown table.

use std::time::{Duration, Instant};

use super::{is_quick, median, quartiles};

/// A comparison has at least this many rounds, and goes on for at least this long. A shared
/// machine's speed changes within a second, so many short runs tell more than a few long ones.
const LEAST_ROUNDS: usize = 7;
const LEAST_TIME: Duration = Duration::from_secs(4);

/// What one run found for each operation, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The time that passed.
    pub time: f64,
    /// The CPU time of both ends together, if that was measured.
    pub cpu: Option<f64>,
}

impl Sample {
    /// A run of `count` operations.
    pub fn of(count: f64, time: Duration, cpu: Option<Duration>) -> Self {
        let each = |total: Duration| total.as_nanos() as f64 / count;
        Self { time: each(time), cpu: cpu.map(each) }
    }
}

impl From<f64> for Sample {
    fn from(time: f64) -> Self {
        Self { time, cpu: None }
    }
}

/// Makes one run.
pub type Probe<'a> = Box<dyn Fn() -> Sample + 'a>;

/// How a figure is shown. A ratio is of two such figures.
#[derive(Clone, Copy, Debug)]
pub enum Unit {
    /// The time for an operation, with its CPU time if that is known.
    Time,
    /// Operations a second.
    Rate,
    /// Bytes a second, for operations of this size.
    Bytes(usize),
}

impl Unit {
    fn show(self, samples: &[Sample]) -> String {
        let time = median(&Vec::from_iter(samples.iter().map(|sample| sample.time)));
        let cpu: Option<Vec<_>> = samples.iter().map(|sample| sample.cpu).collect();
        let duration = |nanoseconds| scaled(nanoseconds, [" ns", " µs", " ms", " s"]);
        match (self, cpu) {
            (Self::Time, Some(cpu)) => {
                format!("{} (CPU {})", duration(time), duration(median(&cpu)))
            }
            (Self::Time, None) => duration(time),
            (Self::Rate, _) => scaled(1e9 / time, ["/s", " k/s", " M/s", " G/s"]),
            (Self::Bytes(size), _) => {
                scaled(1e9 * size as f64 / time, [" B/s", " kB/s", " MB/s", " GB/s"])
            }
        }
    }
}

/// Three digits of `value`, in whichever of `units`, each a thousand times the last, suits it.
fn scaled(value: f64, units: [&str; 4]) -> String {
    let power = (0..3).take_while(|&power| value >= 999.5 * 1e3_f64.powi(power)).count();
    let value = value / 1e3_f64.powi(power as i32);
    let decimals = [99.95, 9.995].into_iter().filter(|&limit| value < limit).count();
    format!("{value:.decimals$}{}", units[power])
}

/// Runs each in turn, round after round, so that a slow spell hits all alike.
pub fn alternate(probes: &[&Probe<'_>]) -> Vec<Vec<Sample>> {
    let (mut samples, start) = (vec![Vec::new(); probes.len()], Instant::now());
    loop {
        samples.iter_mut().zip(probes).for_each(|(samples, probe)| samples.push(probe()));
        if is_quick() || (samples[0].len() >= LEAST_ROUNDS && start.elapsed() >= LEAST_TIME) {
            return samples;
        }
    }
}

/// Starts a table.
pub fn heading() {
    println!("| Case | Ours | Baseline | Ratio (middle half) |\n|---|---|---|---|");
}

/// Measures ours and each named baseline, and prints their rows.
pub fn compare(case: &str, unit: Unit, ours: Probe<'_>, baselines: &[(&str, Probe<'_>)]) {
    let probes = Vec::from_iter([&ours].into_iter().chain(baselines.iter().map(|it| &it.1)));
    let samples = alternate(&probes);
    let named = baselines.iter().zip(&samples[1..]).map(|((name, _), it)| (*name, &it[..]));
    print_rows(case, unit, &samples[0], named);
}

/// Prints a row for each baseline. Every list has one sample for each round, and a ratio is taken
/// within each round.
pub fn print_rows<'a>(
    case: &str,
    unit: Unit,
    ours: &[Sample],
    baselines: impl IntoIterator<Item = (&'a str, &'a [Sample])>,
) {
    let mut lead = format!("{case} | {}", unit.show(ours));
    for (name, theirs) in baselines {
        let divide = |(ours, theirs): (&Sample, &Sample)| match unit {
            Unit::Time => ours.time / theirs.time,
            Unit::Rate | Unit::Bytes(_) => theirs.time / ours.time,
        };
        let [low, ratio, high] = quartiles(ours.iter().zip(theirs).map(divide));
        println!("| {lead} | {name}, {} | {ratio:.2} ({low:.2}–{high:.2}) |", unit.show(theirs));
        lead = "|".to_owned();
    }
}

#[test]
fn a_figure_has_three_digits_and_the_unit_that_suits_it() {
    let show = |unit: Unit, time, cpu| unit.show(&[Sample { time, cpu }]);
    assert_eq!(show(Unit::Time, 999.7, None), "1.00 µs");
    assert_eq!(show(Unit::Time, 35.04, Some(123_456.0)), "35.0 ns (CPU 123 µs)");
    assert_eq!(show(Unit::Rate, 400.0, Some(1.0)), "2.50 M/s");
    assert_eq!(show(Unit::Bytes(1000), 2000.0, None), "500 MB/s");
}
