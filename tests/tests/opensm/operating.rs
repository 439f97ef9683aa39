//! An operator's questions about a damaged fabric, put to `rdmactl` and to infiniband-diags.

use std::collections::BTreeSet;

use rdma_tests::Subnet;
use serde_json::{Value, json};

use crate::commands::{json, line, spawn, text};

/// Two switches and four hosts. h2's link is FDR10, h3 has a narrow second port and a third with no
/// cable, and h4 runs a standby manager.
const TOPOLOGY: &str = r#"devid=0x1003
Hca 1 "h1"
[1] "sw1"[1] # lid 0 lmc 0 "sw1" lid 0 4xQDR

devid=0x1003
Hca 1 "h2"
[1] "sw1"[2] # lid 0 lmc 0 "sw1" lid 0 4xFDR10

devid=0x1003
Hca 3 "h3"
[1] "sw1"[3] # lid 0 lmc 0 "sw1" lid 0 12xQDR
[2] "sw2"[3] # lid 0 lmc 0 "sw2" lid 0 1xSDR

devid=0x1003
Hca 1 "h4"
[1] "sw2"[4] # lid 0 lmc 0 "sw2" lid 0 4xDDR

devid=0xc738
Switch 8 "sw1"
[1] "h1"[1] # "h1" lid 0 4xQDR
[2] "h2"[1] # "h2" lid 0 4xFDR10
[3] "h3"[1] # "h3" lid 0 12xQDR
[7] "sw2"[7] # "sw2" lid 0 4xQDR

devid=0xc738
Switch 8 "sw2"
[3] "h3"[2] # "h3" lid 0 1xSDR
[4] "h4"[1] # "h4" lid 0 4xDDR
[7] "sw1"[7] # "sw1" lid 0 4xQDR
"#;

fn start(managers: &str) -> Subnet {
    let path = std::env::temp_dir().join(format!(
        "{:?}-{}",
        std::thread::current().id(),
        std::process::id()
    ));
    std::fs::write(&path, TOPOLOGY).unwrap();
    let subnet = Subnet::start(&["--topology", path.to_str().unwrap(), "--managers", managers]);
    std::fs::remove_file(path).unwrap();
    subnet
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().expect("an array").iter()
}

fn word(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Checks every line of iblinkinfo's against `discover`, and returns the JSON of that.
fn discover_as_iblinkinfo_does(subnet: &Subnet) -> Value {
    let fabric = json(subnet, "discover");
    let listing = subnet.run("iblinkinfo", "--line");
    let mut checked = 0;
    for node in items(&fabric["nodes"]) {
        for port in items(&node["ports"]).filter(|port| !port["port_guid"].is_null()) {
            let start = format!(
                "{} \"{}\" {} {}[",
                word(&port["port_guid"]),
                word(&node["description"]),
                port["lid"],
                port["port"]
            );
            let squeeze = |line: &str| {
                line.split_whitespace().collect::<Vec<_>>().join(" ").replacen("\" ", "\"", 1)
            };
            let theirs =
                listing.lines().map(squeeze).find(|line| line.starts_with(&start)).expect(&start);
            checked += 1;
            assert_eq!(port["state"] == "down", theirs.contains("Down/"), "{theirs}");
            let end = json!({"node_guid": node["node_guid"], "port": port["port"]});
            let link =
                items(&fabric["links"]).find(|link| link["from"] == end || link["to"] == end);
            let Some(link) = link else {
                assert_eq!(port["state"], "down");
                continue;
            };
            let gigabits = |speed: &Value| match speed.as_str().unwrap() {
                "SDR" => "2.5 Gbps",
                "DDR" => "5.0 Gbps",
                "QDR" => "10.0 Gbps",
                "FDR10" => "10.0 Gbps (FDR10)",
                other => panic!("{other}"),
            };
            let rate = format!(
                "{} {} Active",
                word(&link["width"]).to_uppercase(),
                gigabits(&link["speed"])
            );
            assert!(theirs.contains(&rate), "{rate} is not in {theirs}");
            let width = link["better_width"].as_str().map(str::to_uppercase);
            let speed = link["better_speed"]
                .is_string()
                .then(|| gigabits(&link["better_speed"]).to_owned());
            let better =
                theirs.split("Could be ").skip(1).map(|part| part.trim_end_matches([' ', ')']));
            assert_eq!(
                Vec::from_iter(better),
                Vec::from_iter(width.iter().chain(&speed)),
                "{theirs}"
            );
        }
    }
    assert_eq!(checked, listing.lines().count());
    fabric
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn ports_and_links_agree_with_iblinkinfo() {
    let subnet = start("h1");
    let fabric = discover_as_iblinkinfo_does(&subnet);
    assert_eq!(fabric["nodes"][2]["ports"][2]["state"], "down");
    let printed = text(&subnet, "discover");
    for words in
        ["1x SDR    h3 -- sw2  [could be 12x QDR]", "12x QDR    h3 -- sw1\n", "down: 4-6, 8"]
    {
        assert!(printed.contains(words), "{printed}");
    }
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn fdr10_is_not_shown_as_qdr() {
    let links = json(&start("h1"), "discover")["links"].take();
    assert_eq!([&links[0]["speed"], &links[1]["speed"]], ["QDR", "FDR10"]);
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn a_node_is_found_by_any_of_its_guids_and_has_no_reserved_row() {
    let subnet = start("h1");
    assert!(!text(&subnet, "sa node --guid 0x100001").contains("reserved"));
    let record = json(&subnet, "sa node --guid 0x100001");
    assert_eq!(json(&subnet, "sa node --guid H-0000000000100000"), record);
    assert_eq!(json(&subnet, "sa path --guid 0x100000")["destination_lid"], record["lid"]);
    let both = json(&subnet, "counters --guid 0x100004");
    assert_eq!(Vec::from_iter(items(&both).map(|port| &port["port"])), [1, 2]);
    let output = spawn(&subnet, "sa node --guid 0x100004").wait_with_output().unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("port 2 has the GUID 0x0000000000100006")
    );
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn the_ports_with_errors_agree_with_ibqueryerrors() {
    let subnet = start("h1");
    assert_eq!(text(&subnet, "counters --all --errors"), "0 of 21 ports have errors\n");
    let planted = [
        (r#""h3"[2]"#, "SymbolErrorCounter", 42, "symbol_errors"),
        (r#""sw1"[7]"#, "PortRcvErrors", 65535, "receive_errors"),
        (r#""sw2"[8]"#, "LinkDownedCounter", 3, "link_downs"),
        (r#""h4"[1]"#, "PortXmitWait", 9, "transmit_wait"),
    ];
    for (port, counter, value, _) in planted {
        subnet.console(&format!("PerformanceSet {port} PortCounters.{counter}={value}"));
    }
    let (_, listing) = subnet.run_with_status("ibqueryerrors", "--suppress PortXmitWait");
    let theirs = listing
        .lines()
        .map(str::trim)
        .filter(|line| line.starts_with("GUID") && !line.contains("ALL"));
    let theirs: BTreeSet<_> =
        theirs.map(|line| line.split_once(" port ").unwrap().1.to_owned()).collect();
    let ports = json(&subnet, "counters --all --errors");
    let ours = items(&ports).map(|port| {
        let (_, counter, _, field) =
            planted.iter().find(|row| port["counters"][row.3] != 0).unwrap();
        format!("{}: [{counter} == {}]", port["port"], port["counters"][field])
    });
    assert_eq!((BTreeSet::from_iter(ours), 3), (theirs.clone(), theirs.len()));
    let ends = items(&ports)
        .map(|port| [&port["description"], &port["peer"]["description"]].map(word).join(" "));
    assert_eq!(
        BTreeSet::from_iter(ends),
        ["h3 sw2", "sw1 sw2", "sw2 null"].map(String::from).into()
    );

    let mut watch = spawn(&subnet, "counters --all --errors --interval 50ms --count 400 --json");
    let mut next = || serde_json::from_str::<Value>(&line(watch.stdout.as_mut().unwrap())).unwrap();
    let quiet = next();
    assert_eq!(
        Vec::from_iter(items(&quiet).map(|port| &port["saturated"])),
        [&json!(["receive_errors"])]
    );
    subnet.console(r#"PerformanceSet "h3"[2] PortCounters.SymbolErrorCounter=50"#);
    let rise = std::iter::repeat_with(next)
        .find_map(|ports| items(&ports).find(|port| port["description"] == "h3").cloned());
    assert_eq!(rise.unwrap()["changes"]["symbol_errors"], 8);
    drop(watch.stdout.take());
    assert!(watch.wait().unwrap().success());
}

fn assert_routes_agree(subnet: &Subnet, routes: &[(u16, u16)]) {
    for (from, to) in routes {
        let trace = json(subnet, &format!("trace --from-lid {from} --lid {to}"));
        let hops = trace["hops"].as_array().unwrap().windows(2).map(|pair| {
            let (out, hop) = (&pair[0]["out_port"], &pair[1]);
            let [kind, guid, name] =
                ["node_type", "port_guid", "description"].map(|key| word(&hop[key]));
            format!(
                "[{out}] -> {kind} port {{{guid}}}[{}] lid {1}-{1} \"{name}\"",
                hop["in_port"], hop["lid"]
            )
        });
        let theirs = subnet.run("ibtracert", &format!("{from} {to}"));
        assert_eq!(
            Vec::from_iter(hops),
            Vec::from_iter(theirs.lines().filter(|line| line.starts_with('[')))
        );
    }
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn routes_and_managers_agree_with_ibtracert_and_sminfo() {
    let subnet = start("h1 h4");
    assert_routes_agree(&subnet, &[(1, 7), (7, 1), (4, 6), (6, 5), (2, 7), (7, 2), (3, 4)]);
    let lost = spawn(&subnet, "trace --lid 99").wait_with_output().unwrap();
    assert!(
        lost.status.code() == Some(1)
            && String::from_utf8_lossy(&lost.stderr).contains("has no route")
    );

    let managers = json(&subnet, "managers");
    assert_eq!(Vec::from_iter(items(&managers).map(|row| &row["state"])), ["master", "standby"]);
    for manager in items(&managers) {
        let theirs = subnet.run("sminfo", &manager["lid"].to_string());
        let guid = word(&manager["port_guid"]).replace("0x0000000000", "0x");
        let state = format!("SMINFO_{}", word(&manager["state"]).to_uppercase());
        for words in [guid, state, format!("priority {} ", manager["priority"])] {
            assert!(theirs.contains(&words), "{words} is not in {theirs}");
        }
    }
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn a_pulled_cable_shows_in_a_comparison_and_ends_a_trace() {
    let subnet = start("h1");
    let path = std::env::temp_dir().join(format!("fabric-{}.json", std::process::id()));
    let mut earlier = json(&subnet, "discover");
    let compare = format!("discover --compare {}", path.display());
    std::fs::write(&path, format!("\u{feff}{earlier:#}").replace('\n', "\r\n")).unwrap();
    assert_eq!(json(&subnet, &compare), json!([]));

    earlier["links"][0]["width"] = "12x".into();
    std::fs::write(&path, earlier.to_string()).unwrap();
    // Without a manager, the forwarding tables go on pointing at the pulled cable.
    let lid = json(&subnet, "sa node --guid 0x100009")["lid"].take();
    subnet.kill_manager("h1");
    subnet.console(r#"Unlink "h4""#);
    discover_as_iblinkinfo_does(&subnet);
    let changes = json(&subnet, &compare);
    let found = items(&changes)
        .map(|row| [&row["change"], &row["at"][0]["description"]].map(word).join(" "));
    assert_eq!(
        Vec::from_iter(found),
        ["node-missing h4", "state sw2", "rate h1", "link-missing h4"]
    );
    std::fs::remove_file(path).unwrap();

    let broken = spawn(&subnet, &format!("trace --lid {lid} --json")).wait_with_output().unwrap();
    let trace: Value = serde_json::from_slice(&broken.stdout).unwrap();
    assert_eq!((broken.status.code(), items(&trace["hops"]).count()), (Some(1), 3));
    assert!(word(&trace["failure"]).ends_with("port 4, which is down"), "{trace}");
    assert_routes_agree(&subnet, &[(4, 6), (6, 1)]);
    assert!(!subnet.run_with_status("ibtracert", &format!("4 {lid}")).0.status.success());
}
