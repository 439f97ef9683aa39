//! A measurement as text, as a row of a table, and as JSON.

use std::fmt;
use std::time::Duration;

use rdma_async::DataPath;
use serde::Serialize;

use super::load::Measurement;
use super::plan::Plan;
use crate::commands::rails::RailsReport;

/// What one end did over one or more queue pairs.
pub struct Throughput {
    operations: u64,
    per_second: f64,
}

impl Throughput {
    pub fn new(operations: u64, elapsed: Duration) -> Self {
        let seconds = elapsed.max(Duration::from_nanos(1)).as_secs_f64();
        Self { operations, per_second: operations as f64 / seconds }
    }
}

/// The figures for one size. Those of a bidirectional run are the sums of both directions.
#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    plan: Plan,
    device: String,
    /// A run over rails has none, since each rail has its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    operations: u64,
    ns_per_op: f64,
    ops_per_s: f64,
    bytes_per_s: f64,
    gigabits_per_s: f64,
    /// The part of `bytes_per_s` that the server's operations moved.
    #[serde(skip_serializing_if = "Option::is_none")]
    server_bytes_per_s: Option<f64>,
    #[serde(flatten)]
    latency: Option<Latency>,
    #[serde(skip_serializing_if = "RailsReport::is_empty")]
    rails: RailsReport,
}

#[derive(Serialize)]
struct Latency {
    p50_us: f64,
    p99_us: f64,
    p999_us: f64,
    max_us: f64,
}

impl Report {
    pub fn new(plan: Plan, device: &str, client: &Measurement, server: &[Throughput]) -> Self {
        let own = Throughput::new(client.operations, client.elapsed);
        let server_rate: f64 = server.iter().map(|part| part.per_second).sum();
        let (rate, size) = (own.per_second + server_rate, f64::from(plan.size));
        let micros = |quantile| client.latencies.value_at_quantile(quantile) as f64 / 1e3;
        Self {
            plan,
            device: device.to_owned(),
            path: None,
            operations: server
                .iter()
                .fold(own.operations, |sum, part| sum.saturating_add(part.operations)),
            ns_per_op: 1e9 / rate,
            ops_per_s: rate,
            bytes_per_s: rate * size,
            gigabits_per_s: gigabits(rate * size),
            server_bytes_per_s: plan.bidirectional.then_some(server_rate * size),
            latency: plan.latency.then(|| Latency {
                p50_us: micros(0.5),
                p99_us: micros(0.99),
                p999_us: micros(0.999),
                max_us: micros(1.0),
            }),
            rails: RailsReport::default(),
        }
    }

    pub fn with_path(self, path: Option<DataPath>) -> Self {
        Self { path: path.map(|path| path.to_string()), ..self }
    }

    pub fn with_rails(self, rails: RailsReport) -> Self {
        Self { rails, ..self }
    }

    fn write_conditions(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { depth, batch, pipeline, queue_pairs, bidirectional, .. } = self.plan;
        write!(f, "on {}, depth {depth}, ", self.device.escape_debug())?;
        if pipeline { write!(f, "pipelined") } else { write!(f, "batch {batch}") }?;
        if queue_pairs > 1 {
            write!(f, ", {queue_pairs} queue pairs")?;
        }
        write!(f, "{}", if bidirectional { ", both ways" } else { "" })?;
        self.path.iter().try_for_each(|path| write!(f, ", by {path}"))?;
        writeln!(f)
    }

    /// The gigabits per second of the client's operations and of the server's.
    fn each_way(&self) -> Option<(f64, f64)> {
        let server = self.server_bytes_per_s?;
        Some((gigabits(self.bytes_per_s - server), gigabits(server)))
    }
}

fn gigabits(bytes: f64) -> f64 {
    bytes * 8.0 / 1e9
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { plan, ns_per_op, ops_per_s, gigabits_per_s, .. } = self;
        write!(f, "{} of {} bytes ", plan.operation, plan.size)?;
        self.write_conditions(f)?;
        write!(f, "{ns_per_op:.1} ns an operation, {ops_per_s:.0} a second, ")?;
        write!(f, "{:.1} MB/s, {gigabits_per_s:.3} Gb/s", self.bytes_per_s / 1e6)?;
        if let Some((client, server)) = self.each_way() {
            write!(f, "\n{client:.3} Gb/s by the client, {server:.3} Gb/s by the server")?;
        }
        if let Some(Latency { p50_us, p99_us, p999_us, max_us }) = self.latency {
            write!(f, "\nmedian {p50_us:.2} µs, 99th percentile {p99_us:.2} µs, ")?;
            write!(f, "99.9th {p999_us:.2} µs, maximum {max_us:.2} µs")?;
        }
        self.rails.fmt(f)
    }
}

/// Displays a report as a row of a table, after the table's heading if it is the first.
pub struct Row<'a> {
    pub report: &'a Report,
    pub is_first: bool,
}

impl fmt::Display for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let report = self.report;
        let mut columns = vec![
            ("BYTES", f64::from(report.plan.size), 0),
            ("OPS/s", report.ops_per_s, 0),
            ("MB/s", report.bytes_per_s / 1e6, 1),
            ("Gb/s", report.gigabits_per_s, 3),
        ];
        if let Some((client, server)) = report.each_way() {
            columns.extend([("CLIENT Gb/s", client, 3), ("SERVER Gb/s", server, 3)]);
        }
        if let Some(Latency { p50_us, p99_us, p999_us, max_us }) = report.latency {
            columns.extend([("P50 µs", p50_us, 2), ("P99 µs", p99_us, 2)]);
            columns.extend([("P99.9 µs", p999_us, 2), ("MAX µs", max_us, 2)]);
        }
        if self.is_first {
            write!(f, "{} ", report.plan.operation)?;
            report.write_conditions(f)?;
            columns.iter().try_for_each(|(heading, ..)| write!(f, " {heading:>11}"))?;
            writeln!(f)?;
        }
        columns.iter().try_for_each(|&(_, value, decimals)| write!(f, " {value:11.decimals$}"))
    }
}
