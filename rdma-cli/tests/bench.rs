//! `rdmactl bench` and what every command shares, as a user runs them. Nothing here is timed.

use std::io::{BufRead, BufReader};
use std::process::{Command, Output, Stdio};

use serde_json::Value;

fn rdmactl(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdmactl"));
    command.args(line.split_whitespace()).env("RDMA_DEVICE", "soft").env_remove("RUST_LOG");
    command
}

fn report(line: &str) -> Value {
    let output = rdmactl(&format!("{line} --seconds 0.05 --json")).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

fn complaint(line: &str) -> String {
    let Output { status, stdout, stderr } = rdmactl(line).output().unwrap();
    assert!(!status.success() && stdout.is_empty(), "{line}");
    String::from_utf8(stderr).unwrap()
}

#[test]
fn every_operation_gives_figures_that_agree_with_each_other() {
    for (operation, size) in [("send", 64.0), ("write", 64.0), ("read", 64.0), ("atomic", 8.0)] {
        for flags in [
            "",
            "--depth 3 --batch 5",
            "--pipeline --depth 40",
            "--latency --wait sleep",
            "--latency --depth 2 --batch 2",
        ] {
            let report = report(&format!("bench {operation} --loopback {flags}"));
            let figure = |name: &str| report[name].as_f64();
            let (rate, batch) = (figure("ops_per_s").unwrap(), figure("batch").unwrap());
            assert!(rate > 0.0 && figure("operations").unwrap() % batch == 0.0, "{report}");
            assert!((figure("ns_per_op").unwrap() * rate / 1e9 - 1.0).abs() < 1e-9, "{report}");
            assert!((figure("bytes_per_s").unwrap() / rate - size).abs() < 1e-6, "{report}");
            assert_eq!(figure("p50_us").is_some(), flags.contains("--latency"));
            assert_eq!(report["pipeline"], flags.contains("--pipeline"));
            assert_eq!(report["path"], "shared-memory");
            assert!(figure("p50_us") <= figure("p99_us"));
        }
    }
}

#[test]
fn a_server_refuses_another_operation_and_then_serves_one_run() {
    let mut server = rdmactl("bench send --listen 127.0.0.1:0")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut remarks = BufReader::new(server.stderr.take().unwrap()).lines();
    let address = remarks.next().unwrap().unwrap().rsplit(' ').next().unwrap().to_owned();
    assert!(complaint(&format!("bench read {address}")).contains("it serves send, not read"));
    assert_eq!(report(&format!("bench send {address} --size 100000 --latency"))["size"], 100_000);
    assert!(server.wait().unwrap().success());
}

#[test]
fn a_server_that_sends_too_uses_a_pipeline_if_its_client_does() {
    let mut command = rdmactl("bench send --listen 127.0.0.1:0 --json");
    let mut server = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut remarks = BufReader::new(server.stderr.take().unwrap()).lines();
    let address = remarks.next().unwrap().unwrap().rsplit(' ').next().unwrap().to_owned();
    let report = report(&format!("bench send {address} --pipeline --depth 32 --bidirectional"));
    assert!(report["server_bytes_per_s"].as_f64() > Some(0.0), "{report}");
    let served: Value = serde_json::from_slice(&server.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(served["pipeline"], true);
}

#[test]
fn calls_of_any_size_are_echoed_and_counted() {
    let mut server = rdmactl("bench call --listen 127.0.0.1:0 --json")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut remarks = BufReader::new(server.stderr.take().unwrap()).lines();
    let address = remarks.next().unwrap().unwrap().rsplit(' ').next().unwrap().to_owned();
    assert!(complaint(&format!("bench send {address}")).contains("it serves call, not send"));
    for (flags, size, least) in [
        ("--loopback --latency", 64.0, 1.0),
        ("--loopback --depth 300 --queue-pairs 2", 64.0, 600.0),
        (&format!("{address} --size 300K --depth 3"), 307_200.0, 3.0),
    ] {
        let report = report(&format!("bench call {flags}"));
        let figure = |name: &str| report[name].as_f64().unwrap();
        assert!(report["operation"] == "call" && figure("operations") >= least, "{report}");
        assert!((figure("bytes_per_s") / figure("ops_per_s") - size).abs() < 1e-3, "{report}");
        assert_eq!(report.get("p50_us").is_some(), flags.contains("--latency"));
    }
    let served = server.wait_with_output().unwrap();
    assert!(served.status.success(), "{served:?}");
    assert_eq!(serde_json::from_slice::<Value>(&served.stdout).unwrap()["operation"], "call");
}

#[test]
fn mistakes_are_named_on_standard_error() {
    for (line, words) in [
        ("bench write", "--loopback"),
        ("bench write --loopback --depth 0", "--depth times --batch"),
        ("bench write --loopback --depth 200 --batch 200", "16384"),
        ("bench write --loopback --pipeline --batch 2", "--batch"),
        ("bench write --loopback --size 0", "--size"),
        ("bench atomic --loopback --size 64", "8 bytes"),
        ("bench call --loopback --batch 2", "call cannot be used with --batch"),
        ("bench write --loopback --seconds NaN", "0.001"),
        ("bench write --loopback --device mlx9", "soft"),
    ] {
        assert!(complaint(line).contains(words), "{line}: {}", complaint(line));
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    for line in ["devices", "completions bash", "--help", "--version"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = rdmactl(line).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    }
}

#[test]
fn the_log_is_plain_text_on_standard_error() {
    let output = rdmactl("devices --json").env("RUST_LOG", "debug").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(log.contains("device opened") && !log.contains('\x1b'), "{log}");
    let devices: Value = serde_json::from_slice(&output.stdout).unwrap();
    let soft = devices.as_array().unwrap().last().unwrap();
    assert_eq!([&soft["provider"], &soft["ports"][0]["link_layer"]], ["soft", "ethernet"]);
}

#[test]
fn several_addresses_are_rails_to_one_server() {
    let mut server = rdmactl("bench read --listen 127.0.0.1:0 --listen 127.0.0.2:0");
    let mut server = server.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stderr.take().unwrap()).lines().map(Result::unwrap);
    let addresses = [(); 2].map(|()| lines.next().unwrap().rsplit(' ').next().unwrap().to_owned());
    let addresses = addresses.join(" ");
    assert!(complaint(&format!("bench write {addresses}")).contains("serves read, not write"));
    assert!(complaint(&format!("bench send {addresses}")).contains("`write` and `read`"));
    assert!(complaint(&format!("bench read {addresses} --batch 2")).contains("only --size"));

    let report = report(&format!("bench read {addresses} --size 1M --depth 2"));
    let rails = report["rails"].as_array().unwrap();
    let bytes: u64 = rails.iter().map(|rail| rail["bytes"].as_u64().unwrap()).sum();
    assert_eq!((rails.len(), bytes), (2, report["operations"].as_u64().unwrap() << 20));
    assert!(rails.iter().any(|rail| rail["path"] == "shared-memory"), "{rails:?}");
    assert!(server.wait().unwrap().success());
}
