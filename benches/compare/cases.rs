//! What is compared with what.

use rdma_async::{Device, GidKind};

use crate::programs::{self, alone, between, field, number_before, output_of};
use crate::table::{Probe, Unit, compare, heading};

pub const KIB: usize = 1024;
const LOOPBACK: &str = "127.0.0.1";

fn one(line: String) -> Probe {
    Box::new(move || alone(&line))
}

fn two(line: String) -> Probe {
    Box::new(move || between(&line, LOOPBACK))
}

pub fn ours(arguments: &str) -> Probe {
    two(format!("rdmactl bench {arguments} --device soft --json"))
}

pub fn baseline(arguments: &str) -> Probe {
    two(format!("compare baseline {arguments}"))
}

pub fn ucx(transport: &'static str, test: &'static str, size: usize, count: usize) -> Probe {
    Box::new(move || programs::ucx(transport, test, size, count))
}

pub fn cost() {
    heading();
    for (case, setting, depth, batch, target) in [
        ("One awaited WRITE, depth 1", "", 1, 1, 2.5),
        ("The same, depth 64", "", 64, 1, 2.5),
        ("Batches of 64, for each WRITE", "", 1, 64, 1.25),
        ("Every future pending first, depth 1", "DOUBLE_DEFER=1", 1, 1, 5.0),
        ("The same, depth 64", "DOUBLE_DEFER=1", 64, 1, 5.0),
    ] {
        let flags =
            format!("--device double_ib --depth {depth} --batch {batch} --seconds 0.1 --json");
        let ours = one(format!("{setting} rdmactl bench write --loopback {flags}"));
        let bare = one(format!("{setting} bare_loop {} 0.1", depth * batch));
        compare(case, Unit::Nanoseconds, ours, &[("Bare C loop", bare, Some(target))]);
    }
    for (case, setting, target) in [
        ("A pipeline, depth 64", "", 1.0),
        ("The same, completions deferred", "DOUBLE_DEFER=1", 1.5),
    ] {
        let flags = "--device double_ib --pipeline --depth 64 --seconds 0.1 --json";
        let ours = one(format!("{setting} rdmactl bench write --loopback {flags}"));
        let bare = one(format!("{setting} bare_loop 64 0.1"));
        compare(case, Unit::Nanoseconds, ours, &[("Bare C loop", bare, Some(target))]);
    }
    let overhead = |flags| one(format!("compare overhead --count 2560000 {flags}"));
    let single = ("One queue pair", overhead(""), Some(1.5));
    compare(
        "1,000 busy queue pairs on one CQ",
        Unit::Nanoseconds,
        overhead("--pairs 1000"),
        &[single],
    );
    let single = ("One thread", overhead(""), Some(1.8));
    compare(
        "Two threads, each with its own CQ",
        Unit::Messages,
        overhead("--threads 2"),
        &[single],
    );
    counts();
}

/// The difference between a long run and a short one leaves out the start and the end.
fn counts() {
    println!("\n| For each WRITE | Instructions | Allocations | System calls |\n|---|---|---|---|");
    let callgrind = "valgrind --tool=callgrind --callgrind-out-file=/dev/null";
    let instructions = |output: &str| {
        number_before(output.split_once("Collected :").map_or("", |found| found.1), "\n")
    };
    let [short, long] =
        [0.2, 2.0].map(|seconds| output_of(&format!("{callgrind} bare_loop 1 {seconds}")));
    let operations = field(&long, "operations") - field(&short, "operations");
    println!(
        "| Bare C loop | {:.0} | | |",
        (instructions(&long) - instructions(&short)) / operations
    );
    for (case, setting, flags) in [
        ("Awaited", "", ""),
        ("In batches of 64", "", "--batch 64"),
        ("Pending first", "DOUBLE_DEFER=1", ""),
    ] {
        let each = |tool: &str, read: &dyn Fn(&str) -> f64| {
            let run = |count| {
                read(&output_of(&format!(
                    "{setting} {tool} compare overhead --count {count} {flags}"
                )))
            };
            (run(704_000) - run(64_000)).abs() / 640_000.0
        };
        let allocations = each("", &|output| field(output, "allocations"));
        let calls = each("strace -f -c -U calls", &|output| number_before(output, "total"));
        println!(
            "| {case} | {:.0} | {allocations:.4} | {calls:.4} |",
            each(callgrind, &instructions)
        );
    }
}

pub fn guest() {
    let device = Device::open("rxe0").expect("this runs in the Soft-RoCE guest");
    let gids = device.ports().expect("the ports")[0].gids().to_vec();
    let entry =
        gids.iter().find(|entry| entry.kind() == GidKind::ROCE_V2 && entry.gid().to_ip().is_ipv4());
    let entry = *entry.expect("an IPv4 GID");
    let line = "rdmactl bench send --latency --wait sleep --device rxe0 --seconds 2 --json";
    let ours = Box::new(move || between(line, &entry.gid().to_ip().to_string()));
    let stock: Probe = Box::new(move || programs::pingpong(entry.index(), 4000));
    heading();
    compare(
        "64-byte round trip, sleeping at once",
        Unit::Microseconds,
        ours,
        &[("`ibv_rc_pingpong -e`", stock, Some(1.2))],
    );
}

pub fn embedded() {
    let ours = |arguments: &str| ours(&format!("{arguments} --seconds 0.3"));
    let baseline = |arguments: &str| baseline(&format!("{arguments} --seconds 0.3"));
    heading();
    let baselines = [
        ("Floor, spinning", baseline("udp --echo"), Some(1.5)),
        ("tokio TCP", baseline("tcp --echo"), Some(0.6)),
        ("UCX over TCP", ucx("tcp", "tag_lat", 64, 30_000), None),
        ("UCX over shared memory", ucx("shm", "tag_lat", 64, 500_000), None),
    ];
    compare("64-byte round trip", Unit::Microseconds, ours("send --latency"), &baselines);
    let tcp = ("tokio TCP", baseline("tcp --echo"), Some(1.25));
    compare(
        "The same, sleeping at once",
        Unit::Microseconds,
        ours("send --latency --wait sleep"),
        &[tcp],
    );
    let pinned = |wait| {
        two(format!(
            "taskset -c 0 rdmactl bench send --latency --wait {wait} --device soft --seconds 0.3 --json"
        ))
    };
    let sleeping = ("Sleeping at once", pinned("sleep"), Some(1.5));
    compare(
        "The same, default waiting, on one core",
        Unit::Microseconds,
        pinned("adaptive"),
        &[sleeping],
    );

    let baselines = [
        ("Floor", baseline("udp --batch 32"), Some(0.5)),
        ("tokio TCP, 32 in a write", baseline("tcp --batch 32"), None),
    ];
    compare(
        "64-byte messages, 8 batches of 32 in flight",
        Unit::Messages,
        ours("send --batch 32 --depth 8"),
        &baselines,
    );
    let baselines = [
        ("tokio TCP, a write each", baseline("tcp"), Some(5.0)),
        ("UCX over TCP", ucx("tcp", "tag_bw", 64, 100_000), None),
    ];
    compare("64-byte messages, 64 futures", Unit::Messages, ours("send --depth 64"), &baselines);

    for (case, operation, size, test) in [
        ("64 KiB WRITEs", "write", 64 * KIB, "ucp_put_bw"),
        ("1 MiB WRITEs", "write", KIB * KIB, "ucp_put_bw"),
        ("1 MiB READs", "read", KIB * KIB, "ucp_get"),
    ] {
        let (depth, count) = (depth_for(size), KIB * KIB * 500 / size);
        let baselines = [
            ("Floor", baseline(&format!("udp --size {size} --depth {depth}")), Some(0.8)),
            ("tokio TCP", baseline(&format!("tcp --size {size} --depth {depth}")), None),
            ("UCX over TCP", ucx("tcp", test, size, count), (size == 64 * KIB).then_some(2.0)),
            ("UCX over shared memory", ucx("shm", test, size, count), None),
        ];
        let ours = ours(&format!("{operation} --size {size} --depth {depth}"));
        compare(&format!("{case}, {depth} in flight"), Unit::Bytes(size), ours, &baselines);
    }
}

/// Enough to keep the link busy.
pub fn depth_for(size: usize) -> usize {
    (KIB * KIB / size).clamp(4, 64)
}
