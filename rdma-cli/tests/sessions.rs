//! How the commands meet each other, stay up and stop. Nothing here is timed.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use rdma_async::{ConnectionOptions, Device, DeviceChoice, Listener};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::{TempDir, tempdir};

/// An rdmactl in a folder of its own, which holds the file `in`. It is killed on drop.
struct Process(Child, TempDir);

impl Process {
    fn start(line: &str) -> Self {
        let folder = tempdir().unwrap();
        std::fs::write(folder.path().join("in"), "the contents").unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_rdmactl"));
        command.args(line.split_whitespace()).env("RDMA_DEVICE", "soft").env_remove("RUST_LOG");
        command.current_dir(&folder).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self(command.spawn().unwrap(), folder)
    }

    /// Returns a server, and its address.
    fn listen(line: &str) -> (Self, String) {
        let mut server = Self::start(&format!("{line} --listen 127.0.0.1:0"));
        let remark = first_line(server.0.stderr.as_mut().unwrap());
        (server, remark.rsplit(' ').next().unwrap().to_owned())
    }

    fn interrupt(&self) {
        kill_process(Pid::from_child(&self.0), Signal::INT).unwrap();
    }

    /// Checks the exit status, and returns the rest of standard output and of standard error.
    #[track_caller]
    fn exits_with(&mut self, code: i32) -> (String, String) {
        let output = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        let remarks = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        assert_eq!(self.0.wait().unwrap().code(), Some(code), "{output}{remarks}");
        (output, remarks)
    }

    #[track_caller]
    fn reports(&mut self) -> Vec<Value> {
        self.exits_with(0).0.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn first_line(stream: impl Read) -> String {
    BufReader::with_capacity(1, stream).lines().next().unwrap().unwrap()
}

#[test]
fn each_server_tells_the_other_commands_what_it_is_and_goes_on() {
    let commands = [
        ("ping", "ping", "ping"),
        ("bench", "bench write", "bench write --seconds 0.01"),
        ("copy", "copy --output out", "copy in"),
    ];
    for (name, server, own_client) in commands {
        let (mut server, address) = Process::listen(server);
        for (.., client) in commands.iter().filter(|other| other.0 != name) {
            let (_, remarks) = Process::start(&format!("{client} {address}")).exits_with(1);
            assert!(remarks.contains(&format!("the server is `rdmactl {name}`")), "{remarks}");
        }
        Process::start(&format!("{own_client} {address}")).exits_with(0);
        server.exits_with(0);
    }
}

#[test]
fn a_dash_is_standard_output() {
    let (mut receiver, address) = Process::listen("copy --output -");
    Process::start(&format!("copy in {address}")).exits_with(0);
    assert_eq!(receiver.exits_with(0).0, "the contents");
    assert!(!receiver.1.path().join("-").exists());
}

#[test]
fn a_bench_server_prints_json_and_says_which_flags_are_the_clients() {
    let (mut server, address) = Process::listen("bench write --size 128 --json");
    Process::start(&format!("bench write {address} --size 256 --seconds 0.01")).exits_with(0);
    let (output, remarks) = server.exits_with(0);
    assert!(remarks.contains("no effect here: --size"), "{remarks}");
    assert_eq!(serde_json::from_str::<Value>(&output).unwrap()["size"], 256);
}

#[test]
fn a_sweep_runs_both_ways_over_several_queue_pairs() {
    for operation in ["send", "write", "read"] {
        let (mut server, address) = Process::listen(&format!("bench {operation} --json"));
        for target in [&*address, "--loopback"] {
            let line =
                format!("bench {operation} {target} -s 1,1k..4K -q 3 -t 2 -b -D 10ms --json");
            let rows = Process::start(&line).reports();
            assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["size"])), [1, 1024, 2048, 4096]);
            for row in rows {
                let [total, server, gigabits] =
                    ["bytes_per_s", "server_bytes_per_s", "gigabits_per_s"]
                        .map(|key| row[key].as_f64().unwrap());
                assert!(0.0 < server && server < total, "{row}");
                assert!((gigabits * 1e9 / total - 8.0).abs() < 1e-9, "{row}");
            }
        }
        assert_eq!(server.reports().len(), 3);
    }
    let (table, _) =
        Process::start("bench send --loopback -s 64,4K --latency -D 10ms").exits_with(0);
    assert!(table.lines().count() == 4 && table.contains("P99.9"), "{table}");
}

#[test]
fn an_interrupt_prints_the_summary_and_a_server_can_stay_for_more() {
    let (mut server, address) = Process::listen("ping --keep-listening --json");
    let mut endless = Process::start(&format!("ping {address} --forever -i 1h --json"));
    first_line(endless.0.stdout.as_mut().unwrap());
    let by_name = address.replace("127.0.0.1", "localhost");
    assert_eq!(
        Process::start(&format!("ping {by_name} --from localhost -c 2 -s 4k -q --json")).reports()
            [0]["count"],
        2
    );
    endless.interrupt();
    assert_eq!(endless.reports()[0]["count"], 1);
    server.interrupt();
    let mut counts =
        Vec::from_iter(server.reports().iter().map(|row| row["count"].as_u64().unwrap()));
    counts.sort();
    assert_eq!(counts, [1, 2]);

    let (mut server, address) = Process::listen("bench write");
    let sizes = ["1..64K"; 3].join(",");
    let mut client = Process::start(&format!("bench write {address} -s {sizes} -D 300ms --json"));
    first_line(client.0.stdout.as_mut().unwrap());
    client.interrupt();
    assert!(client.reports().len() < 50);
    server.exits_with(0);
}

#[test]
fn a_ping_that_waits_for_its_next_turn_hears_that_the_server_has_stopped() {
    let (mut server, address) = Process::listen("ping");
    let mut endless = Process::start(&format!("ping {address} --forever -i 1h"));
    first_line(endless.0.stdout.as_mut().unwrap());
    server.interrupt();
    assert!(server.exits_with(0).0.starts_with("answered 1 "));
    let (summary, remarks) = endless.exits_with(1);
    assert!(summary.contains("answered 1 "), "{summary}");
    assert_eq!(remarks, "rdmactl: the server disconnected\n");
}

#[tokio::test]
async fn bench_remarks_on_a_server_that_accepts_it_and_says_nothing() {
    let soft = DeviceChoice::Device(Device::open("soft").unwrap());
    let options = ConnectionOptions::new().device(soft);
    let listener = Listener::bind_with("127.0.0.1:0", &options).await.unwrap();
    let mut client = Process::start(&format!("bench write {}", listener.local_addr()));
    let _connection = listener.accept().await.unwrap();
    let remarks = client.0.stderr.take().unwrap();
    let remark = tokio::task::spawn_blocking(|| first_line(remarks)).await.unwrap();
    assert!(remark.contains("a ping server never will"), "{remark}");
}

#[test]
fn wrong_arguments_exit_with_2() {
    for (line, words) in [
        ("bench write --loopback --depth 0", "--depth"),
        ("bench atomic --loopback --size 64", "8 bytes"),
        ("bench write --loopback -q 257", "--queue-pairs"),
        ("ping 7471", "no host"),
        ("ping 127.0.0.1 --from ::1", "one is IPv4 and one IPv6"),
        ("ping 127.0.0.1 --from ::1%lo", "must be an IPv6 address"),
        ("copy in 127.0.0.1:0", "not the address of one listener"),
        ("trace --sim nobody", "--guid <GUID>|--lid <LID>"),
        ("copy --listen 127.0.0.1:0 --output - --json", "standard output"),
        ("copy - 127.0.0.1", "standard input"),
        ("capture -i lo -w - --json", "standard output"),
        ("discover --sim nobody --retries 101", "at most 100"),
        ("vnic --tap vnic0 --listen 127.0.0.1 --lid 1 --peer 2=::1", "IP version"),
    ] {
        let (_, remarks) = Process::start(line).exits_with(2);
        assert!(remarks.contains(words), "{line}: {remarks}");
    }
}

#[test]
fn a_gid_names_its_interface() {
    let (printed, _) = Process::start("devices").exits_with(0);
    assert!(
        printed.lines().any(|line| line.contains("127.0.0.1") && line.ends_with(" on lo")),
        "{printed}"
    );
}
