//! Management datagrams on ibsim with real OpenSM: NodeRecord queries against a libibmad loop,
//! discovery against ibnetdiscover, and a sweep for errors against ibqueryerrors.
//!
//! Needs a C compiler and Debian's ibsim-utils, libumad2sim0,
//! opensm, infiniband-diags and libibmad-dev.

use std::process::Command;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput};
use futures::stream::{self, StreamExt};
use rdma_mad::{Client, ClientOptions, Guid};
use rdma_tests::{Subnet, Wiring, runtime};

const HOSTS: [u64; 4] = [0x10_0001, 0x10_0003, 0x10_0005, 0x10_0007];
/// Makes this program discover the named simulator's fabric, and exit.
const DISCOVER: &str = "DISCOVER_SIMULATOR";

fn node_records(criterion: &mut Criterion) {
    let baseline = std::env::current_exe().unwrap().with_file_name("libibmad_loop");
    let compiled = Command::new("cc")
        .args(["-O2", "-Wall", "-Wextra", "-Werror"])
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/libibmad_loop.c"), "-libmad", "-o"])
        .arg(&baseline)
        .status();
    assert!(compiled.is_ok_and(|status| status.success()), "install gcc and libibmad-dev");

    let (subnet, runtime) = (Subnet::start(&[]), runtime());
    let client = runtime.block_on(subnet.client());
    let mut group = criterion.benchmark_group("NodeRecord, 4 hosts");
    group.throughput(Throughput::Elements(1)).sampling_mode(SamplingMode::Flat);
    group.bench_function("libibmad", |bencher| {
        let guids = HOSTS.map(|guid| guid.to_string()).join(" ");
        bencher.iter_custom(|count| {
            let printed = subnet.run(&baseline, &format!("{count} {guids}"));
            Duration::from_nanos(printed.trim().parse().unwrap())
        });
    });
    for concurrency in [1, 32] {
        group.bench_function(format!("rdma-mad, {concurrency} at once"), |bencher| {
            bencher.iter_custom(|count| runtime.block_on(query(&client, count, concurrency)));
        });
    }
    group.finish();
}

async fn query(client: &Client, count: u64, concurrency: usize) -> Duration {
    let start = Instant::now();
    let guids = HOSTS.map(Guid::new).into_iter().cycle().take(count as usize);
    let check = async |guid| assert_eq!(client.node_record(guid).await.unwrap().port_guid(), guid);
    stream::iter(guids).for_each_concurrent(concurrency, check).await;
    start.elapsed()
}

/// Both sides are a whole process, from its start until it has printed its findings.
fn discovery(criterion: &mut Criterion) {
    let subnet = Subnet::start(&["--hosts", "648"]);
    let theirs = |options| subnet.run("ibnetdiscover", &format!("--ports {options}"));
    let ours = || {
        let mut this_program = Command::new(std::env::current_exe().unwrap());
        String::from_utf8(this_program.env(DISCOVER, subnet.name()).output().unwrap().stdout)
            .unwrap()
    };
    let expected = list(&Wiring::of_ibnetdiscover(&theirs("")));
    let mut group = criterion.benchmark_group("discovery, 648 hosts");
    group.sampling_mode(SamplingMode::Flat);
    group.bench_function("ibnetdiscover", |bencher| bencher.iter(|| theirs("")));
    // As many SMPs in flight as ours has.
    group.bench_function("ibnetdiscover -o 16", |bencher| bencher.iter(|| theirs("-o 16")));
    group.bench_function("rdma-mad", |bencher| bencher.iter(|| assert!(ours() == expected)));
    group.finish();
}

/// Both sides are a whole process, and must find the one port that has errors.
fn sweep(criterion: &mut Criterion) {
    let mut build = Command::new(env!("CARGO"));
    assert!(build.args(["build", "--release", "-p", "rdma-cli"]).status().unwrap().success());
    let this_program = std::env::current_exe().unwrap();
    let rdmactl = this_program.ancestors().nth(2).unwrap().join("rdmactl");

    let subnet = Subnet::start(&["--hosts", "648"]);
    subnet.console(r#"PerformanceSet "h600"[1] PortCounters.SymbolErrorCounter=42"#);
    let theirs = || {
        let (_, printed) = subnet.run_with_status("ibqueryerrors", "");
        assert!(printed.contains("SymbolErrorCounter == 42"), "{printed}");
    };
    let ours = || {
        let mut command = Command::new(&rdmactl);
        command.args(["counters", "--all", "--errors", "--sim", subnet.name(), "--sim-node", "h2"]);
        let printed = String::from_utf8(command.output().unwrap().stdout).unwrap();
        assert!(printed.ends_with("symbol_errors 42\n1 of 2592 ports have errors\n"), "{printed}");
    };
    let mut group = criterion.benchmark_group("error sweep, 648 hosts");
    group.sampling_mode(SamplingMode::Flat);
    group.bench_function("ibqueryerrors", |bencher| bencher.iter(theirs));
    group.bench_function("rdmactl", |bencher| bencher.iter(ours));
    group.finish();
}

async fn discover(simulator: String) {
    let client = Client::open_with(&ClientOptions::new().simulator(simulator).simulated_node("h2"))
        .await
        .unwrap();
    print!("{}", list(&Wiring::of(&client.discover().await.unwrap())));
    client.close().await;
}

fn list(wiring: &Wiring) -> String {
    format!("{:?}\n{:?}\n", wiring.nodes, wiring.links)
}

fn main() {
    if let Ok(simulator) = std::env::var(DISCOVER) {
        return runtime().block_on(discover(simulator));
    }
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    node_records(&mut criterion);
    discovery(&mut criterion);
    sweep(&mut criterion);
    criterion.final_summary();
}
