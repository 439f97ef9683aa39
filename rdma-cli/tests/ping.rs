//! `rdmactl ping` on loopback.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};

use rdma_async::{Connection, Listener, RemoteRegion};
use serde_json::Value;

fn ping(arguments: &[&str]) -> Child {
    let mut rdmactl = Command::new(env!("CARGO_BIN_EXE_rdmactl"));
    rdmactl.arg("ping").args(arguments).stdout(Stdio::piped()).stderr(Stdio::piped());
    rdmactl.spawn().unwrap()
}

/// A server, and its address.
fn server() -> (Child, String) {
    let mut server = ping(&["--listen", "127.0.0.1:0", "--json"]);
    let mut line = String::new();
    BufReader::new(server.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    (server, line.split_whitespace().last().unwrap().to_owned())
}

fn reports(child: Child) -> Vec<Value> {
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

async fn assert_fails(child: Child, words: &str) {
    let output = tokio::task::spawn_blocking(|| child.wait_with_output()).await.unwrap().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && error.contains(words), "{words:?} is not in: {error}");
}

#[test]
fn each_ping_is_timed_and_the_server_exits_with_its_client() {
    for size in ["1", "65535"] {
        let (server, address) = server();
        let lines = reports(ping(&[&address, "--count", "3", "--size", size, "--json"]));
        let [pings @ .., summary] = &lines[..] else { panic!("no output") };
        let times = pings.iter().map(|ping| ping["time_us"].as_f64().unwrap());
        assert_eq!((pings.len(), &summary["count"]), (3, &3.into()));
        assert_eq!(summary["max_us"].as_f64(), times.reduce(f64::max));
        assert_eq!(reports(server)[0]["count"], 3);
    }
}

#[test]
fn the_summary_names_the_path() {
    for (flag, path) in [("--count=1", "shared-memory"), ("--traffic-class=8", "udp")] {
        let (server, address) = server();
        assert_eq!(reports(ping(&[&address, flag, "--quiet", "--json"]))[0]["path"], path);
        reports(server);
    }
}

#[test]
fn the_client_connects_from_the_address_that_it_is_given() {
    let (server, address) = server();
    reports(ping(&[&address, "--from", "127.0.0.9", "--traffic-class", "0x6A", "--json"]));
    assert!(reports(server)[0]["client"].as_str().unwrap().starts_with("127.0.0.9:"));
}

#[tokio::test]
async fn a_server_that_returns_other_bytes_is_found_out() {
    let listener = Listener::bind("127.0.0.1:0").await.unwrap();
    let client = ping(&[&listener.local_addr().to_string()]);
    let connection = listener.accept().await.unwrap();
    connection.send(connection.recv().await.unwrap().unwrap()).await.unwrap();
    let sink = connection.recv().await.unwrap().unwrap();
    let (address, key) = (sink[..8].try_into().unwrap(), sink[8..12].try_into().unwrap());
    let region = RemoteRegion::new(u64::from_be_bytes(address), 64, u32::from_be_bytes(key));
    let mut wrong = connection.buffer().await.unwrap();
    wrong.copy_from(b"BCx").unwrap();
    connection.queue_pair().write(wrong, region).await.unwrap();
    let (_, ()) = tokio::join!(connection.send(sink), assert_fails(client, "changed at byte 2"));
}

#[tokio::test]
async fn a_client_that_breaks_the_protocol_is_named() {
    for (message, words) in [(&[0xff; 16][..], "limit of 65535"), (b"hello", "sent 5 bytes")] {
        let (server, address) = server();
        let connection = Connection::connect(address).await.unwrap();
        let (_, ()) = tokio::join!(connection.send_slice(message), assert_fails(server, words));
    }
}

#[tokio::test]
async fn bad_arguments_are_refused() {
    assert_fails(ping(&[]), "ADDR[:PORT]").await;
    assert_fails(ping(&["127.0.0.1:7", "--traffic-class", "256"]), "0 to 255").await;
    assert_fails(ping(&["127.0.0.1:7", "--from", "203.0.113.77"]), "from 203.0.113.77").await;
    assert_fails(ping(&["--listen", "127.0.0.1:0", "--from", "::1"]), "cannot be used with").await;
    assert_fails(ping(&["127.0.0.1:"]), "not a port").await;
    assert_fails(ping(&["127.0.0.1:7", "--size", "65536"]), "1..=65535").await;
    assert_fails(ping(&["127.0.0.1:7", "--count", "0"]), "--count").await;
    assert_fails(ping(&["--listen", "127.0.0.1:0", "--size", "9"]), "cannot be used with").await;
}
