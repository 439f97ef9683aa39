//! What is compared with what.

use rdma_async::{Device, GidKind};
use rdma_benches::table::{Probe, Sample, Unit, compare, heading};

use crate::programs::{self, alone, between, with_cpu};

pub const KIB: usize = 1024;
const LOOPBACK: &str = "127.0.0.1";

pub fn one(line: String) -> Probe<'static> {
    Box::new(move || alone(&line).into())
}

pub fn two(line: String, seconds: f64) -> Probe<'static> {
    let line = format!("{line} --seconds {seconds}");
    Box::new(move || with_cpu(seconds, || between(&line, LOOPBACK)))
}

pub fn ours(arguments: &str, seconds: f64) -> Probe<'static> {
    two(format!("rdmactl bench {arguments} --device soft --json"), seconds)
}

pub fn baseline(arguments: &str, seconds: f64) -> Probe<'static> {
    two(format!("compare baseline {arguments}"), seconds)
}

pub fn ucx(
    transport: &'static str,
    test: &'static str,
    size: usize,
    count: usize,
) -> Probe<'static> {
    Box::new(move || programs::ucx(transport, test, size, count).into())
}

/// For a program that goes on spinning after its run, which would count as the run's CPU time.
fn without_cpu(probe: Probe<'static>) -> Probe<'static> {
    Box::new(move || Sample { cpu: None, ..probe() })
}

pub fn cost() {
    const DEFER: &str = "DOUBLE_DEFER=1";
    heading();
    for (case, setting, flags, in_flight) in [
        ("A pipeline, depth 64", "", "--pipeline --depth 64", 64),
        ("The same, completions deferred", DEFER, "--pipeline --depth 64", 64),
        ("Batches of 64, for each WRITE", "", "--depth 1 --batch 64", 64),
        ("One awaited WRITE, depth 1", "", "--depth 1", 1),
        ("One awaited WRITE, depth 64", "", "--depth 64", 64),
        ("Completions deferred, depth 1", DEFER, "--depth 1", 1),
        ("Every future pending first, depth 1", DEFER, "--depth 1 --wait sleep", 1),
        ("Every future pending first, depth 64", DEFER, "--depth 64", 64),
    ] {
        let flags = format!("--device double_ib {flags} --seconds 0.1 --json");
        let ours = one(format!("{setting} rdmactl bench write --loopback {flags}"));
        let bare = one(format!("{setting} bare_loop {in_flight} 0.1"));
        compare(case, Unit::Time, ours, &[("Bare C loop", bare)]);
    }
    let receives = |flags| one(format!("compare overhead --way receives --count 256000 {flags}"));
    let case = "Awaited receives with cvlan and timestamps";
    compare(case, Unit::Time, receives("--fields"), &[("Without them", receives(""))]);

    let writes = |flags| one(format!("compare overhead --count 1280000 {flags}"));
    let case = "1,000 busy queue pairs on one CQ";
    compare(case, Unit::Time, writes("--pairs 1000"), &[("One queue pair", writes(""))]);
    let case = "Two threads, each with its own CQ";
    compare(case, Unit::Rate, writes("--threads 2"), &[("One thread", writes(""))]);
}

pub fn guest() {
    let device = Device::open("rxe0").expect("this runs in the Soft-RoCE guest");
    let gids = device.ports().expect("the ports")[0].gids().to_vec();
    let entry =
        gids.iter().find(|entry| entry.kind() == GidKind::ROCE_V2 && entry.gid().to_ip().is_ipv4());
    let entry = *entry.expect("an IPv4 GID");
    let line = "rdmactl bench send --latency --wait sleep --device rxe0 --seconds 2 --json";
    let ours = Box::new(move || between(line, &entry.gid().to_ip().to_string()).into());
    let stock: Probe<'_> = Box::new(move || programs::pingpong(entry.index(), 4000).into());
    heading();
    let case = "64-byte round trip, sleeping at once";
    compare(case, Unit::Time, ours, &[("`ibv_rc_pingpong -e`", stock)]);
}

const SECONDS: f64 = 0.2;

pub fn embedded() {
    heading();
    round_trips();
    throughput();
}

fn round_trips() {
    let tcp = || ("tokio TCP", baseline("tcp --echo", SECONDS));
    let baselines = [
        ("Floor, spinning", without_cpu(baseline("udp --echo", SECONDS))),
        ("UCX over TCP, spinning", ucx("tcp", "tag_lat", 64, 15_000)),
        tcp(),
    ];
    compare("64-byte round trip", Unit::Time, ours("send --latency", SECONDS), &baselines);
    let sleeping = ours("send --latency --wait sleep", SECONDS);
    compare("The same, sleeping at once", Unit::Time, sleeping, &[tcp()]);

    let pinned = |line: &str| two(format!("taskset -c 0 {line}"), SECONDS);
    let waiting =
        |wait| pinned(&format!("rdmactl bench send --latency {wait} --device soft --json"));
    let baselines = [
        ("Sleeping at once", waiting("--wait sleep")),
        ("tokio TCP", pinned("compare baseline tcp --echo")),
    ];
    compare("Default waiting, both ends on one core", Unit::Time, waiting(""), &baselines);

    let on_one_thread = |way| one(format!("compare overhead --way {way} --count 10000"));
    let tcp = ("tokio TCP", on_one_thread("tcp-round-trips"));
    compare("Both ends on one thread", Unit::Time, on_one_thread("round-trips"), &[tcp]);
}

fn throughput() {
    let ours = |arguments: &str| ours(arguments, SECONDS);
    let baseline = |arguments: &str| baseline(arguments, SECONDS);
    let baselines = [
        ("Floor", baseline("udp --batch 32")),
        ("tokio TCP, 32 in a write", baseline("tcp --batch 32")),
    ];
    let case = "64-byte messages, 8 batches of 32 in flight";
    compare(case, Unit::Rate, ours("send --batch 32 --depth 8"), &baselines);
    let case = "64-byte messages, a pipeline of 256";
    compare(case, Unit::Rate, ours("send --pipeline --depth 256"), &baselines[..1]);
    let baselines = [
        ("tokio TCP, a write each", baseline("tcp")),
        ("UCX over TCP", ucx("tcp", "tag_bw", 64, 50_000)),
    ];
    compare("64-byte messages, 64 futures", Unit::Rate, ours("send --depth 64"), &baselines);

    for (case, operation, size, test) in [
        ("64 KiB WRITEs", "write", 64 * KIB, "ucp_put_bw"),
        ("1 MiB WRITEs", "write", KIB * KIB, "ucp_put_bw"),
        ("1 MiB READs", "read", KIB * KIB, "ucp_get"),
    ] {
        let (depth, count) = (depth_for(size), KIB * KIB * 150 / size);
        let baselines = [
            ("Floor", baseline(&format!("udp --size {size} --depth {depth}"))),
            ("tokio TCP", baseline(&format!("tcp --size {size} --depth {depth}"))),
            ("UCX over TCP", ucx("tcp", test, size, count)),
        ];
        let ours = ours(&format!("{operation} --size {size} --depth {depth}"));
        compare(&format!("{case}, {depth} in flight"), Unit::Bytes(size), ours, &baselines);
    }
}

/// Enough to keep the link busy.
pub fn depth_for(size: usize) -> usize {
    (KIB * KIB / size).clamp(4, 64)
}
