//! The embedded provider's byte streams on long, lossy and shared paths, beside the kernel's TCP.
//! It needs root, and `rdmactl` on the PATH for the `copy` table. Arguments choose among the tables.
//!
//! ```sh
//! cargo bench -p rdma-benches --bench paths -- [clean] [faulty] [shared] [copy]
//! ```

mod flows;
mod hosts;
mod relay;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use flows::{Flow, Outcome, measure};
use relay::Link;

const TIME: Duration = Duration::from_secs(3);
const BBR: Flow = Flow::Tcp("bbr");
const CUBIC: Flow = Flow::Tcp("cubic");

fn main() {
    let chosen = Vec::from_iter(std::env::args().skip(1).filter(|word| !word.starts_with("--")));
    let tables: [(&str, fn()); _] =
        [("clean", clean), ("faulty", faulty), ("shared", shared), ("copy", copy)];
    for (name, table) in tables {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            table();
            println!();
        }
    }
}

fn clean() {
    print_heading();
    for milliseconds in [1, 10, 50, 160].into_iter().take(rdma_benches::rounds(4)) {
        print_row(&format!("{milliseconds} ms, 400 Mbit/s"), Link::clean(milliseconds, 400));
    }
}

fn faulty() {
    let link = Link::clean(10, 100);
    print_heading();
    print_row("10 ms, 100 Mbit/s", link);
    print_row("The same, 1% loss", Link { loss: 0.01, ..link });
    print_row("The same, 1% reordering", Link { reordering: 0.01, ..link });
}

fn print_heading() {
    println!("| Path | Ours (sent again) | With default socket buffers | BBR | CUBIC |");
    println!("|---|---|---|---|---|");
}

fn print_row(name: &str, link: Link) {
    // A loss holds back a round trip or two of data, which must not sway the figure.
    let time = TIME.max(50 * link.round_trip);
    let [large, default] = [false, true].map(|default_buffers| {
        hosts::DEFAULT_BUFFERS.store(default_buffers, Relaxed);
        let Outcome { rates, retransmitted } = measure(link, &[Flow::Ours], time);
        hosts::DEFAULT_BUFFERS.store(false, Relaxed);
        format!("{:.1} ({:.2}%)", rates[0], 100.0 * retransmitted)
    });
    let [bbr, cubic] = [BBR, CUBIC].map(|flow| measure(link, &[flow], time).rates[0]);
    println!("| {name} | {large} | {default} | {bbr:.1} | {cubic:.1} |");
}

fn shared() {
    let link = Link::clean(10, 100);
    println!("| 10 ms, 100 Mbit/s | Together, MB/s | Shares |\n|---|---|---|");
    for (name, tcp) in [("BBR", BBR), ("CUBIC", CUBIC)] {
        let rates = measure(link, &[Flow::Ours, tcp], 2 * TIME).rates;
        let sum = rates[0] + rates[1];
        println!("| Ours beside {name} | {sum:.1} | TCP has {:.0}% |", 100.0 * rates[1] / sum);
    }
    let rates = measure(link, &[Flow::Ours; hosts::CLIENTS as usize], 3 * TIME).rates;
    let (sum, squares) =
        (rates.iter().sum::<f64>(), rates.iter().map(|rate| rate * rate).sum::<f64>());
    let fairness = sum * sum / squares / rates.len() as f64;
    println!("| {} of ours | {sum:.1} | Jain's fairness is {fairness:.3} |", rates.len());
}

fn copy() {
    let link = Link::clean(10, 400);
    let [bbr, cubic] = [BBR, CUBIC].map(|flow| measure(link, &[flow], TIME).rates[0]);
    println!("| Path | `rdmactl copy` of 200 MiB | BBR | CUBIC |\n|---|---|---|---|");
    println!("| 10 ms, 400 Mbit/s | {:.1} | {bbr:.1} | {cubic:.1} |", flows::copy(link, 200 << 20));
}
