//! Two processes of one host, through shared memory.

use rdma_benches::table::{Unit, compare, heading};

use crate::cases::{self, KIB, depth_for, two};

const SECONDS: f64 = 0.2;
/// UCX's messages through shared memory, which are copied twice, as ours are.
const UCX: &str = "posix,sysv,self";

pub fn local() {
    let ours = |arguments: &str| cases::ours(arguments, SECONDS);
    let baseline = |arguments: &str| cases::baseline(arguments, SECONDS);
    let ucx = |test, size, count| ("UCX", cases::ucx(UCX, test, size, count));
    let unix = |flags: &str| ("tokio Unix socket", baseline(&format!("unix {flags}")));
    let ring = |flags: &str| ("Bare ring", baseline(&format!("ring {flags}")));
    heading();

    let baselines = [ucx("tag_lat", 64, 200_000), ring("--echo"), unix("--echo")];
    compare("64-byte round trip", Unit::Time, ours("send --latency"), &baselines);
    let sleeping = ours("send --latency --wait sleep");
    compare("The same, sleeping at once", Unit::Time, sleeping, &[unix("--echo")]);
    let pinned = |line: &str| two(format!("taskset -c 0 {line}"), SECONDS);
    let baselines = [("tokio Unix socket", pinned("compare baseline unix --echo"))];
    let on_one_core = pinned("rdmactl bench send --latency --device soft --json");
    compare("The same, both ends on one core", Unit::Time, on_one_core, &baselines);

    let baselines = [ucx("tag_bw", 64, 1_500_000), ring("")];
    let case = "64-byte messages, 8 batches of 32 in flight";
    compare(case, Unit::Rate, ours("send --batch 32 --depth 8"), &baselines);
    let case = "64-byte messages, a pipeline of 256";
    compare(case, Unit::Rate, ours("send --pipeline --depth 256"), &baselines[..1]);
    let case = "64-byte messages, 64 futures";
    compare(case, Unit::Rate, ours("send --depth 64"), &[ucx("tag_bw", 64, 1_500_000), unix("")]);

    for (case, size) in [("64 KiB WRITEs", 64 * KIB), ("1 MiB WRITEs", KIB * KIB)] {
        let (depth, count) = (depth_for(size), KIB * KIB * KIB / size);
        let flags = format!("--size {size} --depth {depth}");
        let baselines = [ucx("tag_bw", size, count), ring(&flags), unix(&flags)];
        let ours = ours(&format!("write {flags}"));
        compare(&format!("{case}, {depth} in flight"), Unit::Bytes(size), ours, &baselines);
    }
    let (size, flags) = (64 * KIB, "--size 65536");
    let baselines = [ucx("tag_bw", size, 16 * KIB), unix(flags)];
    let stream = baseline(&format!("byte-stream {flags}"));
    compare("A byte stream, in writes of 64 KiB", Unit::Bytes(size), stream, &baselines);
}
