//! Latency and throughput by message size.

use std::error::Error;

use plotters::coord::Shift;
use plotters::prelude::*;
use rdma_benches::median;
use rdma_benches::table::{Probe, alternate};

use crate::cases::{KIB, baseline, depth_for, ours, ucx};

const SIZES: [usize; 6] = [64, 512, 4 * KIB, 32 * KIB, 256 * KIB, KIB * KIB];
const SECONDS: f64 = 0.1;
const LINES: [(&str, RGBColor); 3] = [
    ("Ours over UDP", RGBColor(0, 114, 178)),
    ("tokio TCP", RGBColor(213, 94, 0)),
    ("UCX over TCP", RGBColor(0, 158, 115)),
];

pub fn draw(path: &str) -> Result<(), Box<dyn Error>> {
    let count = |size: usize| (50 * KIB * KIB / size).min(5000);
    let round_trips = measure(
        "Round trip, µs",
        |_, time| time / 1e3,
        |size| {
            [
                ours(&format!("send --latency --size {size}"), SECONDS),
                baseline(&format!("tcp --echo --size {size}"), SECONDS),
                ucx("tcp", "tag_lat", size, count(size)),
            ]
        },
    );
    let streams = measure(
        "Messages in one direction, GB/s",
        |size, time| size as f64 / time,
        |size| {
            let flags = format!("--size {size} --depth {}", depth_for(size));
            [
                ours(&format!("send {flags}"), SECONDS),
                baseline(&format!("tcp {flags}"), SECONDS),
                ucx("tcp", "tag_bw", size, 3 * count(size)),
            ]
        },
    );
    Ok(std::fs::write(path, render(&round_trips, &streams)?)?)
}

fn render(round_trips: &Panel, streams: &Panel) -> Result<String, Box<dyn Error>> {
    let mut picture = String::new();
    let page = SVGBackend::with_string(&mut picture, (1000, 420)).into_drawing_area();
    page.fill(&WHITE)?;
    let (left, right) = page.split_horizontally(500);
    panel(&left, round_trips)?;
    panel(&right, streams)?;
    page.present()?;
    drop((page, left, right));
    Ok(picture)
}

/// A title, and for each size a value for each line.
type Panel = (&'static str, Vec<Vec<f64>>);

fn measure(
    title: &'static str,
    value: impl Fn(usize, f64) -> f64,
    probes: impl Fn(usize) -> [Probe<'static>; 3],
) -> Panel {
    println!("\n| {title} | {} |\n|---|---|---|---|", LINES.map(|line| line.0).join(" | "));
    let row = |size| {
        let times = alternate(&probes(size).each_ref()).into_iter();
        let times = times.map(|samples| Vec::from_iter(samples.iter().map(|sample| sample.time)));
        let values = Vec::from_iter(times.map(|times| value(size, median(&times))));
        let cells: Vec<_> = values.iter().map(|value| format!("{value:.2}")).collect();
        println!("| {} | {} |", name(size), cells.join(" | "));
        values
    };
    (title, SIZES.map(row).into())
}

fn name(size: usize) -> String {
    let exponent = size.ilog2() as usize / 10;
    format!("{} {}", size >> (10 * exponent), ["B", "KiB", "MiB"][exponent])
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    (title, rows): &Panel,
) -> Result<(), Box<dyn Error>> {
    let values = || rows.iter().flatten().copied();
    let range = values().fold(f64::MAX, f64::min) / 2.0..values().fold(0.0, f64::max) * 2.0;
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 20))
        .margin(20)
        .x_label_area_size(25)
        .y_label_area_size(45)
        .build_cartesian_2d(0..SIZES.len() - 1, range.log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .x_label_formatter(&|&index| name(SIZES[index]))
        .y_label_formatter(&|value| format!("{}", *value as f32))
        .draw()?;
    for (line, (label, colour)) in LINES.into_iter().enumerate() {
        let style = colour.stroke_width(2);
        let series = LineSeries::new(rows.iter().map(|row| row[line]).enumerate(), style);
        chart
            .draw_series(series)?
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    Ok(chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerRight)
        .background_style(WHITE)
        .draw()?)
}

#[test]
fn the_plot_names_every_line_and_size() {
    let rows =
        SIZES.map(|size| [1.0, 5.0, 0.03].map(|scale| scale * (size as f64).sqrt()).to_vec());
    let picture = render(&("Left", rows.to_vec()), &("Right", rows.to_vec())).unwrap();
    for label in LINES.map(|line| line.0.to_owned()).into_iter().chain(SIZES.map(name)) {
        assert_eq!(picture.lines().filter(|line| *line == label).count(), 2, "{label}");
    }
}
