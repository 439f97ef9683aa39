//! The examples that are whole services, run as their users run them.

mod support;

use rustix::process::{Pid, Signal, kill_process};
use support::{Server, example, text_of_success};

/// Runs the example alone, and then three clients at once against one server.
fn serves_several_clients(name: &str, report: &str) {
    let server = Server::start(example(name).arg("--listen"));
    let client = || example(name).args(["--connect", &server.address]).spawn().unwrap();
    for run in [example(name).spawn().unwrap(), client(), client(), client()] {
        assert_eq!(text_of_success(run.wait_with_output().unwrap()).trim(), report);
    }
}

#[test]
fn axum_serves_concurrent_requests() {
    serves_several_clients("http", "32 requests on 4 connections, 349520 bytes echoed intact");
}

#[test]
fn tonic_serves_concurrent_requests() {
    serves_several_clients("grpc", "64 concurrent calls and 64 streamed notes intact");
}

#[test]
fn the_page_cache_serves_writers_and_readers() {
    serves_several_clients("page_cache", "48 values, 1128048 bytes, written and read intact");
}

#[test]
fn the_rails_example_serves_several_peers() {
    serves_several_clients("rails", "16 blocks of 2097152 bytes written");
}

#[test]
fn the_key_value_service_stores_values_of_every_size_and_stops_when_interrupted() {
    assert!(include_str!("../key_value.rs").lines().count() < 100);
    let mut server = Server::start(example("key_value").arg("serve"));
    let checked = example("key_value").args(["check", &server.address]).output().unwrap();
    let sizes = [10, 1024, 102_400, 16_777_216].map(|len| format!("{len} bytes: intact\n"));
    assert_eq!(text_of_success(checked), sizes.concat() + "absent: NOT_FOUND: no such key\n");
    kill_process(Pid::from_child(&server.process), Signal::INT).unwrap();
    assert!(server.process.wait().unwrap().success());
}
