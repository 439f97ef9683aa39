//! Runs the examples as their users do.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Output, Stdio};

pub fn example(name: &str) -> Command {
    let tests = std::env::current_exe().unwrap();
    let mut command = Command::new(tests.ancestors().nth(2).unwrap().join("examples").join(name));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[track_caller]
pub fn text_of_success(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub struct Server {
    pub process: Child,
    pub address: String,
}

impl Server {
    /// Gives `command` a free address as its last argument.
    pub fn start(command: &mut Command) -> Self {
        let address = format!("{}:0", rdma_tests::host());
        let mut process = command.arg(address).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        Self { process, address: line.trim().strip_prefix("listening on ").unwrap().to_owned() }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
