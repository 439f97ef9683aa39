//! `rdmactl` and the example, which the suite puts on the PATH.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use rdma_tests::{Subnet, run};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

pub fn spawn(subnet: &Subnet, arguments: &str) -> Child {
    let mut command = Command::new("rdmactl");
    command.args(arguments.split(' ')).args(["--sim", subnet.name(), "--sim-node", "h2"]);
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

pub fn text(subnet: &Subnet, arguments: &str) -> String {
    let output = spawn(subnet, arguments).wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn json(subnet: &Subnet, arguments: &str) -> Value {
    serde_json::from_str(&text(subnet, &format!("{arguments} --json"))).unwrap()
}

pub fn line(stream: &mut impl std::io::Read) -> String {
    BufReader::with_capacity(1, stream).lines().next().unwrap().unwrap()
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn each_command_prints_its_json() {
    run(async {
        let subnet = Subnet::start(&[]);
        let node = json(&subnet, "sa node --guid 0x0000000000100005");
        let keys = ["node_guid", "port_guid", "node_type", "description"];
        assert_eq!(
            keys.map(|key| &node[key]),
            ["0x0000000000100004", "0x0000000000100005", "ca", "h3"]
        );
        let lid = node["lid"].as_u64().unwrap();
        for same in
            ["--guid 0000:0000:0010:0005", &format!("--lid {lid}"), &format!("--lid 0X{lid:X}")]
        {
            assert_eq!(json(&subnet, &format!("sa node {same}")), node);
        }
        assert_eq!(json(&subnet, "sa nodes --type CA --description h3"), json!([node]));
        assert_eq!(json(&subnet, "sa nodes --type router"), json!([]));

        let path = json(&subnet, &format!("sa path --lid {lid}"));
        assert_eq!([&path["source_gid"], &path["destination_gid"]], ["fe80::10:3", "fe80::10:5"]);
        assert_eq!(json(&subnet, "sa path --guid 0x100005 --from-gid fe80::10:3"), path);

        subnet.console(r#"PerformanceSet "h3"[1] PortCounters.SymbolErrorCounter=42"#);
        assert_eq!(json(&subnet, "counters --guid 0x100005")[0]["counters"]["symbol_errors"], 42);
        assert_eq!(json(&subnet, "counters --guid 0x200000").as_array().unwrap().len(), 36);

        let fabric = json(&subnet, "discover");
        assert_eq!(["nodes", "links"].map(|key| fabric[key].as_array().unwrap().len()), [7, 6]);
        assert_eq!(keys.map(|key| &fabric["nodes"][2][key]), keys.map(|key| &node[key]));
        assert_eq!(fabric["nodes"][2]["lid"], lid);

        let example =
            Command::new("example-node_records").env("IBSIM_SOCKNAME", subnet.name()).output();
        let printed = String::from_utf8(example.unwrap().stdout).unwrap();
        assert!(
            printed.contains("0x0000000000100005  ca      h3") && printed.contains("7 records")
        );
        assert_eq!(subnet.slots_taken(), 1);
    });
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn a_command_that_fails_says_why_and_gives_its_slot_back() {
    run(async {
        let subnet = Subnet::start(&[]);
        for (arguments, reason) in [
            ("sa node --guid 0x77", "no such record"),
            ("sa node --guid 77", "not a GUID"),
            ("sa nodes", "truncated"),
            ("sa node --lid 1 --sm-lid 99 --timeout 20", "timed out"),
            ("counters --lid 0", "no port has LID 0"),
            ("discover --timeout 0", "out of range"),
        ] {
            let output = spawn(&subnet, arguments).wait_with_output().unwrap();
            assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
            assert!(String::from_utf8_lossy(&output.stderr).contains(reason), "{output:?}");
            assert_eq!(subnet.slots_taken(), 1);
        }

        subnet.console(r#"Error "h4"[1] 100"#);
        let partial = spawn(&subnet, "discover --json").wait_with_output().unwrap();
        let fabric: Value = serde_json::from_slice(&partial.stdout).unwrap();
        assert!(!partial.status.success());
        assert_eq!(["nodes", "failures"].map(|key| fabric[key].as_array().unwrap().len()), [6, 1]);
    });
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn watching_prints_notices_and_a_signal_gives_the_slots_back() {
    run(async {
        let subnet = Subnet::start(&[]);
        for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
            let mut watch = spawn(&subnet, "sa watch --json");
            assert!(line(watch.stderr.as_mut().unwrap()).contains("watching"));
            assert_eq!(subnet.slots_taken(), 3);
            if signal == Signal::INT {
                subnet.console(r#"Unlink "h4""#);
                let notices = std::iter::repeat_with(|| line(watch.stdout.as_mut().unwrap()));
                let mut notices = notices.map(|line| serde_json::from_str::<Value>(&line).unwrap());
                let departure = notices.find(|notice| notice["trap"] == 65).unwrap();
                assert_eq!(departure["subject_gid"], "fe80::10:7");
            }
            kill_process(Pid::from_child(&watch), signal).unwrap();
            assert!(watch.wait().unwrap().success());
            assert_eq!(subnet.slots_taken(), 1);
        }

        let mut stuck = spawn(&subnet, "sa node --lid 1 --sm-lid 99 --timeout 600000");
        while subnet.slots_taken() == 1 {}
        kill_process(Pid::from_child(&stuck), Signal::INT).unwrap();
        assert_eq!((stuck.wait().unwrap().code(), subnet.slots_taken()), (Some(1), 1));
    });
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn discovery_shows_its_progress_on_a_terminal() {
    let subnet = Subnet::start(&[]);
    let command = format!("rdmactl discover --sim {} >/dev/null", subnet.name());
    let mut script = Command::new("script");
    let output = script.args(["-qec", &command, "/dev/null"]).env("TERM", "xterm").output();
    let output = output.unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("nodes: 1, links: 0"), "{output:?}");
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn a_transactions_events_are_in_its_span() {
    let subnet = Subnet::start(&[]);
    let mut command = Command::new("rdmactl");
    command.args(["sa", "node", "--lid", "1", "--sim", subnet.name()]);
    let output = command.env("RUST_LOG", "rdma_mad=debug").output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    let span = "mad{class=3 method=Get attribute=17 destination=the subnet manager}";
    for event in ["sending", "answered"] {
        assert!(log.lines().any(|line| line.contains(span) && line.contains(event)), "{log}");
    }
}

#[test]
#[ignore = "needs ibsim, OpenSM and Graphviz"]
fn a_hostile_description_stays_text() {
    run(async {
        let description = "\x1b[2J\u{9b}\x7f\u{202e}<b>&lt;\\N]; x\\";
        let topology = format!(
            "Hca 1 \"h1\" # \"{description}\"\n[1] \"h2\"[1]\n\nHca 1 \"h2\"\n[1] \"h1\"[1]\n"
        );
        let path = std::env::temp_dir().join(format!("topology-{}", std::process::id()));
        std::fs::write(&path, topology).unwrap();
        let subnet = Subnet::start(&["--topology", path.to_str().unwrap()]);
        std::fs::remove_file(path).unwrap();

        assert_eq!(json(&subnet, "sa node --guid 0x100001")["description"], description);
        assert_eq!(json(&subnet, "discover")["nodes"][0]["description"], description);
        for command in ["sa node --guid 0x100001", "discover"] {
            for format in ["", " --json"] {
                let printed = text(&subnet, &format!("{command}{format}"));
                assert!(printed.contains("[2J"), "{printed}");
                assert!(printed.chars().all(|c| matches!(c, '\n' | ' '..='~')), "{printed:?}");
            }
        }

        let mut dot = Command::new("dot");
        let mut dot =
            dot.arg("-Tsvg").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        dot.stdin
            .take()
            .unwrap()
            .write_all(text(&subnet, "discover --graphviz").as_bytes())
            .unwrap();
        let drawing = String::from_utf8(dot.wait_with_output().unwrap().stdout).unwrap();
        assert_eq!(drawing.matches(r#"class="node""#).count(), 2);
        let shown = r">\u{1b}[2J\u{9b}\u{7f}\u{202e}&lt;b&gt;&amp;lt;\\N]; x\\</text>";
        assert!(drawing.contains(shown), "{drawing}");
    });
}
