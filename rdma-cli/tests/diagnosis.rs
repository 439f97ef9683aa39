//! `rdmactl resolve` and `rdmactl doctor`, as far as loopback takes them.

use std::process::Command;

use serde_json::{Value, json};

fn json_of(arguments: &[&str]) -> Value {
    let mut rdmactl = Command::new(env!("CARGO_BIN_EXE_rdmactl"));
    serde_json::from_slice(&rdmactl.args(arguments).arg("--json").output().unwrap().stdout).unwrap()
}

#[test]
fn loopback_resolves_from_any_spelling() {
    for gid in ["127.0.0.1", "127.0.0.1/8", "0000:0000:0000:0000:0000:FFFF:7F00:0001\n"] {
        let hop = json_of(&["resolve", gid, "--from", gid]);
        let fields = ["mac", "vlan_id", "tagged", "interface"].map(|key| &hop[key]);
        assert_eq!(json!(fields), json!(["00:00:00:00:00:00", null, false, "lo"]), "{gid}");
    }
}

#[test]
fn the_doctor_finds_the_embedded_provider_well_and_has_a_remedy_for_the_rest() {
    let Value::Array(findings) = json_of(&["doctor"]) else { panic!("not an array") };
    assert!(findings.iter().any(|f| f["check"] == "embedded" && f["status"] == "ok"));
    for finding in findings {
        assert_eq!(finding["status"] == "ok", finding["remedy"].is_null(), "{finding}");
    }
}
