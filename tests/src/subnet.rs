//! A simulated InfiniBand subnet with real OpenSM, by way of `examples/with-ibsim`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use rdma_mad::discovery::{End, Fabric};
use rdma_mad::{Client, ClientOptions};
use rustix::process::{Pid, Signal, kill_process};

/// Lasts until it is dropped, or this process ends.
#[derive(Debug)]
pub struct Subnet {
    script: Child,
    name: String,
    folder: PathBuf,
    shim: String,
}

impl Subnet {
    /// Takes the script's options.
    pub fn start(options: &[&str]) -> Self {
        let hold = r#"printf '%s\n' "$IBSIM_SOCKNAME" "$IBSIM_FOLDER" "$IBSIM_SHIM"; cat"#;
        let mut script =
            Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/with-ibsim"))
                .args(options)
                .args(["sh", "-c", hold])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
        let mut lines = BufReader::new(script.stdout.take().unwrap()).lines();
        let mut next = || lines.next().expect("the subnet did not start").unwrap();
        Self { script, name: next(), folder: next().into(), shim: next() }
    }

    /// The simulator's socket name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// For a client on `node`, with patience for a loaded machine.
    pub fn options(&self, node: &str) -> ClientOptions {
        let options = ClientOptions::new().simulator(&self.name).simulated_node(node);
        options.timeout(Duration::from_secs(10))
    }

    /// A client on h2.
    pub async fn client(&self) -> Client {
        Client::open_with(&self.options("h2")).await.unwrap()
    }

    /// What a libibumad program on h2 prints.
    pub fn run(&self, program: impl AsRef<OsStr>, arguments: &str) -> String {
        let (output, printed) = self.run_with_status(program, arguments);
        assert!(output.status.success(), "{arguments}: {output:?}");
        printed
    }

    /// Like [`Self::run`], for a program whose exit status is one of its findings.
    pub fn run_with_status(&self, program: impl AsRef<OsStr>, arguments: &str) -> (Output, String) {
        let output = Command::new(program)
            .args(arguments.split_whitespace())
            .envs([("IBSIM_SOCKNAME", &*self.name), ("SIM_HOST", "h2"), ("LD_PRELOAD", &self.shim)])
            .env("PATH", "/usr/sbin:/usr/bin")
            .current_dir(&self.folder)
            .output()
            .expect("infiniband-diags is installed");
        let printed = String::from_utf8(output.stdout.clone()).unwrap();
        (output, printed)
    }

    /// Has ibsim's console carry out a command, and returns what that printed.
    pub fn console(&self, command: &str) -> String {
        const PROMPT: &str = "sim> ";
        let after = |start: usize| loop {
            let log = fs::read_to_string(self.folder.join("console.log")).unwrap();
            if log[start..].ends_with(PROMPT) {
                return log[start..].to_owned();
            }
            std::thread::sleep(Duration::from_millis(2));
        };
        let start = after(0).len();
        fs::write(self.folder.join("console"), format!("{command}\n")).unwrap();
        after(start).replace(PROMPT, "")
    }

    /// How many of ibsim's slots are taken.
    pub fn slots_taken(&self) -> usize {
        self.console("Attached").matches("Client ").count()
    }

    /// Kills the OpenSM on `node`.
    pub fn kill_manager(&self, node: &str) {
        let pid = fs::read_to_string(self.folder.join(format!("opensm-{node}/pid"))).unwrap();
        kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    }
}

impl Drop for Subnet {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        _ = self.script.wait();
    }
}

/// A fabric's nodes and cables, in a form that two programs' findings can be compared in. Each
/// adapter must have one port.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Wiring {
    /// Port GUID, LID and description.
    pub nodes: BTreeSet<(u64, u16, String)>,
    /// Each end's port GUID and number.
    pub links: BTreeSet<[(u64, u8); 2]>,
}

impl Wiring {
    /// What this project found.
    pub fn of(fabric: &Fabric) -> Self {
        let nodes = fabric.nodes().iter().map(|node| {
            let description = node.description().unwrap().to_string();
            (node.info().port_guid().get(), node.lid().unwrap().get(), description)
        });
        let end =
            |end: End| (fabric.node(end.node()).unwrap().info().port_guid().get(), end.port());
        let links = fabric.links().iter().map(|link| link.ends().map(end));
        Self { nodes: nodes.collect(), links: links.collect() }
    }

    /// What `ibnetdiscover --ports` printed: `TYPE LID PORT GUID WIDTH SPEED`, and for a cabled
    /// port `- TYPE LID PORT GUID ( 'NAME' - 'NAME' )`.
    pub fn of_ibnetdiscover(ports: &str) -> Self {
        let mut wiring = Self::default();
        for line in ports.lines().filter(|line| line.contains(" - ")) {
            let words: Vec<_> = line.split_whitespace().collect();
            let end = |at: usize| {
                let guid = u64::from_str_radix(&words[at + 3][2..], 16).unwrap();
                (guid, words[at + 2].parse().unwrap())
            };
            let (near, far) = (end(0), end(7));
            let description = line.split('\'').nth(1).unwrap().to_owned();
            wiring.nodes.insert((near.0, words[1].parse().unwrap(), description));
            wiring.links.insert([near.min(far), near.max(far)]);
        }
        wiring
    }
}
