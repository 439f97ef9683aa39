//! Management datagrams on ibsim with real OpenSM: NodeRecord queries against a libibmad loop,
//! discovery against ibnetdiscover, and a sweep for errors against ibqueryerrors.
//!
//! Needs a C compiler, Debian's ibsim-utils, libumad2sim0, opensm, infiniband-diags and libibmad-dev,
//! and `rdmactl` on the PATH, where `benches/compare/run` puts it.

use std::process::Command;
use std::time::{Duration, Instant};

use futures::stream::{self, StreamExt};
use rdma_benches::table::{Probe, Sample, Unit, compare, heading};
use rdma_mad::{Client, ClientOptions, Guid};
use rdma_tests::{Subnet, Wiring, runtime};

const HOSTS: [u64; 4] = [0x10_0001, 0x10_0003, 0x10_0005, 0x10_0007];
const QUERIES: u32 = 1000;
/// Makes this program discover the named simulator's fabric, and exit.
const DISCOVER: &str = "DISCOVER_SIMULATOR";

fn node_records() {
    let baseline = std::env::current_exe().unwrap().with_file_name("libibmad_loop");
    let compiled = Command::new("cc")
        .args(["-O2", "-Wall", "-Wextra", "-Werror"])
        .args([concat!(env!("CARGO_MANIFEST_DIR"), "/libibmad_loop.c"), "-libmad", "-o"])
        .arg(&baseline)
        .status();
    assert!(compiled.is_ok_and(|status| status.success()), "install gcc and libibmad-dev");

    let (subnet, runtime) = (Subnet::start(&[]), runtime());
    let client = runtime.block_on(subnet.client());
    let each = |elapsed| Sample::of(QUERIES.into(), elapsed, None);
    let theirs = || {
        let guids = HOSTS.map(|guid| guid.to_string()).join(" ");
        let printed = subnet.run(&baseline, &format!("{QUERIES} {guids}"));
        each(Duration::from_nanos(printed.trim().parse().unwrap()))
    };
    for concurrency in [1, 32] {
        let ours = Box::new(|| each(runtime.block_on(query(&client, concurrency))));
        let case = format!("NodeRecord queries, {concurrency} at once");
        compare(&case, Unit::Rate, ours, &[("A libibmad loop", Box::new(theirs))]);
    }
}

fn timed<'a>(run: impl Fn() + 'a) -> Probe<'a> {
    Box::new(move || {
        let start = Instant::now();
        run();
        Sample::of(1.0, start.elapsed(), None)
    })
}

async fn query(client: &Client, concurrency: usize) -> Duration {
    let start = Instant::now();
    let guids = HOSTS.map(Guid::new).into_iter().cycle().take(QUERIES as usize);
    let check = async |guid| assert_eq!(client.node_record(guid).await.unwrap().port_guid(), guid);
    stream::iter(guids).for_each_concurrent(concurrency, check).await;
    start.elapsed()
}

/// Both sides are a whole process, from its start until it has printed its findings.
fn discovery() {
    let subnet = Subnet::start(&["--hosts", "648"]);
    let theirs = |options| subnet.run("ibnetdiscover", &format!("--ports {options}"));
    let ours = || {
        let mut this_program = Command::new(std::env::current_exe().unwrap());
        String::from_utf8(this_program.env(DISCOVER, subnet.name()).output().unwrap().stdout)
            .unwrap()
    };
    let expected = list(&Wiring::of_ibnetdiscover(&theirs("")));
    let baselines = [
        ("`ibnetdiscover`", timed(|| drop(theirs("")))),
        // As many SMPs in flight as ours has.
        ("`ibnetdiscover -o 16`", timed(|| drop(theirs("-o 16")))),
    ];
    compare("Discovering 648 hosts", Unit::Time, timed(|| assert!(ours() == expected)), &baselines);
}

/// Both sides are a whole process, and must find the one port that has errors.
fn sweep() {
    let subnet = Subnet::start(&["--hosts", "648"]);
    subnet.console(r#"PerformanceSet "h600"[1] PortCounters.SymbolErrorCounter=42"#);
    let theirs = || {
        // On one core, ibqueryerrors now and then crashes on ibsim. That is too rare to move the median.
        let mut runs = (0..3).map(|_| subnet.run_with_status("ibqueryerrors", ""));
        let (_, printed) = runs.find(|(output, _)| output.status.code().is_some()).unwrap();
        assert!(printed.contains("SymbolErrorCounter == 42"), "{printed}");
    };
    let ours = || {
        let mut command = Command::new("rdmactl");
        command.args(["counters", "--all", "--errors", "--sim", subnet.name(), "--sim-node", "h2"]);
        let printed = String::from_utf8(command.output().unwrap().stdout).unwrap();
        assert!(printed.ends_with("symbol_errors 42\n1 of 2592 ports have errors\n"), "{printed}");
    };
    let case = "Sweeping their 2,592 ports for errors";
    compare(case, Unit::Time, timed(ours), &[("`ibqueryerrors`", timed(theirs))]);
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
    heading();
    node_records();
    discovery();
    sweep();
}
