//! The echo examples, run as their users run them.

mod support;

use std::io::{BufRead, BufReader, Write};
use std::process::Child;

use rustix::process::{Pid, Signal, kill_process};
use support::{Server, example, text_of_success};

impl Server {
    /// A client that has had one reply.
    fn client(&self) -> Child {
        let mut client = example("echo_client").arg(&self.address).spawn().unwrap();
        client.stdin.as_ref().unwrap().write_all(b"first\n").unwrap();
        let mut line = String::new();
        BufReader::new(client.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "first\n");
        client
    }

    fn interrupt(&mut self) {
        kill_process(Pid::from_child(&self.process), Signal::INT).unwrap();
        assert!(self.process.wait().unwrap().success());
    }
}

#[test]
fn echo_and_mio_echo_check_their_replies() {
    let device = rdma_async::Device::preferred().unwrap();
    let report = text_of_success(example("echo").output().unwrap());
    for expected in [device.name(), "connected by", "p99", "MB/s", "intact"] {
        assert!(report.contains(expected), "{report}");
    }
    let report = text_of_success(example("mio_echo").output().unwrap());
    assert!(report.starts_with(&format!("1000 messages echoed on {}", device.name())), "{report}");
}

#[test]
fn two_servers_and_several_clients_run_at_once() {
    let mut servers =
        [Server::start(&mut example("echo_server")), Server::start(&mut example("echo_server"))];
    let clients: Vec<_> = (0..6).map(|number| servers[number % 2].client()).collect();
    for (number, client) in clients.into_iter().enumerate() {
        let input = format!("client {number}\r\n\n{}\nünïcode, unended", "long ".repeat(5000));
        client.stdin.as_ref().unwrap().write_all(input.as_bytes()).unwrap();
        assert_eq!(text_of_success(client.wait_with_output().unwrap()), input);
    }
    servers.iter_mut().for_each(Server::interrupt);
}

#[test]
fn a_stopped_server_tells_its_clients_and_frees_its_port() {
    let mut server = Server::start(&mut example("echo_server"));
    let client = server.client();
    server.interrupt();
    client.stdin.as_ref().unwrap().write_all(b"too late\n").unwrap();
    let newcomer = example("echo_client").arg(&server.address).spawn().unwrap();
    for (client, expected) in [(client, "closed the connection"), (newcomer, "nobody listens")] {
        let output = client.wait_with_output().unwrap();
        assert!(!output.status.success());
        assert!(String::from_utf8_lossy(&output.stderr).contains(expected), "{output:?}");
    }
}

#[test]
fn an_unknown_device_in_the_environment_is_named() {
    let output = example("echo").env("RDMA_DEVICE", "mlx9").output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && error.contains("RDMA_DEVICE") && error.contains("mlx9"));
}
