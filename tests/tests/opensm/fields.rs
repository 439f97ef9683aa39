//! Comparing with what the InfiniBand diagnostics print.

use rdma_mad::Mtu;

pub type Fields = Vec<(String, String)>;

/// Pairs the tools' labels with our values.
macro_rules! fields {
    ($($label:literal => $value:expr),* $(,)?) => {
        vec![$(($label.to_owned(), $value.to_string())),*]
    };
}
pub(crate) use fields;

/// Asserts that the `Label....value` lines are just `ours`, in order, apart from those `ignored`.
#[track_caller]
pub fn assert_agree(printed: &str, ours: Fields, ignored: &[&str]) {
    let theirs = printed.lines().filter_map(|line| {
        let (label, value) = line.split_once("..").or_else(|| line.split_once(":."))?;
        Some((label.trim().trim_end_matches(':').to_owned(), value.trim_start_matches('.').into()))
    });
    let theirs = theirs.filter(|(label, _): &(String, String)| !ignored.contains(&label.as_str()));
    let theirs: Fields = theirs.map(normalised).collect();
    assert!(!theirs.is_empty(), "{printed}");
    assert_eq!(ours.into_iter().map(normalised).collect::<Fields>(), theirs);
}

fn normalised((label, value): (String, String)) -> (String, String) {
    let value = value.trim().to_lowercase().replace('-', "");
    let value = match (value.as_str(), value.strip_prefix("0x")) {
        ("true", _) => "1".to_owned(),
        ("false", _) => "0".to_owned(),
        ("channel adapter", _) => "ca".to_owned(),
        (_, Some(digits)) => u128::from_str_radix(digits, 16).unwrap().to_string(),
        _ => value,
    };
    (label, value)
}

/// The tools print a reply's MTU, rate and lifetime together with the selector "exactly".
pub fn exactly(code: u8) -> u8 {
    0x80 | code
}

pub fn mtu_code(mtu: Option<Mtu>) -> u8 {
    exactly(mtu.unwrap().code())
}

/// The fields of a PortInfo, or of a record that embeds one.
macro_rules! port_fields {
    ($port:expr) => {{
        use crate::fields::{lanes, speeds, widths};
        let port = &$port;
        fields![
            "GidPrefix" => port.gid_prefix(),
            "Lid" => port.lid(),
            "SMLid" => port.sm_lid(),
            "CapMask" => port.capability_mask(),
            "DiagCode" => port.diagnostic_code(),
            "MkeyLeasePeriod" => port.m_key_lease_period(),
            "LocalPort" => port.local_port(),
            "LinkWidthEnabled" => widths(port.link_width_enabled()),
            "LinkWidthSupported" => widths(port.link_width_supported()),
            "LinkWidthActive" => port.link_width_active(),
            "LinkSpeedSupported" => speeds(port.link_speed_supported()),
            "LinkState" => port.state(),
            "PhysLinkState" => port.physical_state(),
            "LinkDownDefState" => port.link_down_default_state(),
            "ProtectBits" => port.m_key_protection(),
            "LMC" => port.lmc(),
            "LinkSpeedActive" => speeds(port.link_speed_active()),
            "LinkSpeedEnabled" => speeds(port.link_speed_enabled()),
            "NeighborMTU" => port.neighbor_mtu().unwrap(),
            "SMSL" => port.sm_service_level(),
            "VLCap" => lanes(port.vl_capacity()),
            "InitType" => port.init_type(),
            "VLHighLimit" => port.vl_high_limit(),
            "VLArbHighCap" => port.vl_arbitration_high_capacity(),
            "VLArbLowCap" => port.vl_arbitration_low_capacity(),
            "InitReply" => port.init_type_reply(),
            "MtuCap" => port.mtu_capacity().unwrap(),
            "VLStallCount" => port.vl_stall_count(),
            "HoqLife" => port.head_of_queue_lifetime(),
            "OperVLs" => lanes(port.operational_vls()),
            "PartEnforceInb" => port.partition_enforcement_inbound(),
            "PartEnforceOutb" => port.partition_enforcement_outbound(),
            "FilterRawInb" => port.filter_raw_inbound(),
            "FilterRawOutb" => port.filter_raw_outbound(),
            "MkeyViolations" => port.m_key_violations(),
            "PkeyViolations" => port.p_key_violations(),
            "QkeyViolations" => port.q_key_violations(),
            "GuidCap" => port.guid_capacity(),
            "ClientReregister" => port.client_reregister(),
            "McastPkeyTrapSuppressionEnabled" => port.multicast_p_key_trap_suppression(),
            "SubnetTimeout" => port.subnet_timeout(),
            "RespTimeVal" => port.response_time(),
            "LocalPhysErr" => port.local_physical_errors(),
            "OverrunErr" => port.overrun_errors(),
            "MaxCreditHint" => port.max_credit_hint(),
            "RoundTrip" => port.link_round_trip_latency(),
            "CapabilityMask2" => port.capability_mask_2(),
            "LinkSpeedExtActive" => match port.link_speed_extended_active() {
                0 => "No Extended Speed",
                _ => "some extended speed",
            },
            "LinkSpeedExtSupported" => port.link_speed_extended_supported(),
            "LinkSpeedExtEnabled" => port.link_speed_extended_enabled(),
        ]
    }};
}
pub(crate) use port_fields;

pub fn widths(mask: u8) -> String {
    names(mask, &["1X", "4X", "8X", "12X", "2X"])
}

pub fn speeds(mask: u8) -> String {
    names(mask, &["2.5 Gbps", "5.0 Gbps", "10.0 Gbps"])
}

pub fn lanes(code: u8) -> &'static str {
    ["No change", "VL0", "VL0-1", "VL0-3", "VL0-7", "VL0-14"][usize::from(code)]
}

fn names(mask: u8, names: &[&str]) -> String {
    let set = names.iter().enumerate().filter(|(bit, _)| mask >> bit & 1 == 1);
    set.map(|(_, name)| *name).collect::<Vec<_>>().join(" or ")
}
