//! SMPs, counters and discovery, against smpquery, perfquery and ibnetdiscover.

use rdma_mad::{Class, Client, Destination, DirectedRoute, Method, Request};
use rdma_tests::{Subnet, Wiring, run};

use crate::fields::{assert_agree, fields, port_fields};
use crate::{guid, lid, switch_guid};

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn smps_agree_by_lid_and_by_directed_route() {
    run(async {
        let subnet = Subnet::start(&[]);
        let client = subnet.client().await;
        let (host, switch) = (lid(&client, guid(4)).await, lid(&client, switch_guid(1)).await);
        let route = |text: &str| Destination::from(text.parse::<DirectedRoute>().unwrap());
        for (target, arguments, name) in [
            (host.into(), host.to_string(), "h4"),
            (switch.into(), switch.to_string(), "leaf2"),
            (route("0"), "0 -D".to_owned(), "h2"),
            (route("0,1,19"), "0,1,19 -D".to_owned(), "spine1"),
        ] {
            let smpquery = |what: &str, port: &str| {
                subnet.run("smpquery", &format!("{what} {arguments} {port}"))
            };
            let description = client.node_description(target.clone()).await.unwrap();
            assert_eq!(description.to_string(), name);
            assert_agree(
                &smpquery("nodedesc", ""),
                fields!["Node Description" => description],
                &[],
            );

            let node = client.node_info(target.clone()).await.unwrap();
            let ours = fields![
                "BaseVers" => node.base_version(),
                "ClassVers" => node.class_version(),
                "NodeType" => node.node_type(),
                "NumPorts" => node.port_count(),
                "SystemGuid" => node.system_image_guid(),
                "Guid" => node.node_guid(),
                "PortGuid" => node.port_guid(),
                "PartCap" => node.partition_capacity(),
                "DevId" => node.device_id(),
                "Revision" => node.revision(),
                "LocalPort" => node.local_port(),
                "VendorId" => node.vendor_id(),
            ];
            assert_agree(&smpquery("nodeinfo", ""), ours, &[]);

            let port = client.port_info(target.clone(), 1).await.unwrap();
            assert_agree(&smpquery("portinfo", "1"), port_fields!(port), &["Mkey"]);

            if name.starts_with('h') {
                continue;
            }
            let switch = client.switch_info(target).await.unwrap();
            let ours = fields![
                "LinearFdbCap" => switch.linear_fdb_capacity(),
                "RandomFdbCap" => switch.random_fdb_capacity(),
                "McastFdbCap" => switch.multicast_fdb_capacity(),
                "LinearFdbTop" => switch.linear_fdb_top(),
                "DefPort" => switch.default_port(),
                "DefMcastPrimPort" => switch.default_multicast_primary_port(),
                "DefMcastNotPrimPort" => switch.default_multicast_not_primary_port(),
                "LifeTime" => switch.lifetime(),
                "StateChange" => switch.port_state_change(),
                "OptSLtoVLMapping" => switch.optimized_sl_to_vl_mapping(),
                "LidsPerPort" => switch.lids_per_port(),
                "PartEnforceCap" => switch.partition_enforcement_capacity(),
                "InboundPartEnf" => switch.inbound_enforcement_capable(),
                "OutboundPartEnf" => switch.outbound_enforcement_capable(),
                "FilterRawInbound" => switch.filter_raw_inbound_capable(),
                "FilterRawOutbound" => switch.filter_raw_outbound_capable(),
                "EnhancedPort0" => switch.enhanced_port_0(),
                "MulticastFDBTop" => switch.multicast_fdb_top(),
            ];
            assert_agree(&smpquery("switchinfo", ""), ours, &[]);
        }

        let p_keys = Request::new(Class::SUBNET_MANAGEMENT, Method::GET, 0x16);
        assert_eq!(client.call(host, &p_keys).await.unwrap().data()[..4], [0xff, 0xff, 0, 0]);
    });
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn counters_agree() {
    run(async {
        let subnet = Subnet::start(&[]);
        let client = subnet.client().await;
        let switch = lid(&client, switch_guid(1)).await;
        // Gives each counter a value of its own, on a port that the queries do not pass through.
        let preset = |attribute: &str, perfquery: &str, base: u64| {
            let printed = subnet.run("perfquery", &format!("{perfquery} {switch} 2"));
            let names = printed.lines().skip(3).filter_map(|line| line.split(':').next());
            let names = names.filter(|name| !["CounterSelect2", "QP1Dropped"].contains(name));
            for (index, name) in (0..).zip(names) {
                let value = base + if name.contains("Port") { 20 + index } else { 1 + index };
                subnet.console(&format!(r#"PerformanceSet "leaf2"[2] {attribute}.{name}={value}"#));
            }
            subnet.run("perfquery", &format!("{perfquery} {switch} 2"))
        };

        let printed = preset("PortCounters", "", 0);
        let counters = client.port_counters(switch, 2).await.unwrap();
        assert_eq!((counters.symbol_errors(), counters.transmit_wait()), (1, 36));
        let ours = fields![
            "PortSelect" => counters.port(),
            "SymbolErrorCounter" => counters.symbol_errors(),
            "LinkErrorRecoveryCounter" => counters.link_error_recoveries(),
            "LinkDownedCounter" => counters.link_downs(),
            "PortRcvErrors" => counters.receive_errors(),
            "PortRcvRemotePhysicalErrors" => counters.receive_remote_physical_errors(),
            "PortRcvSwitchRelayErrors" => counters.receive_switch_relay_errors(),
            "PortXmitDiscards" => counters.transmit_discards(),
            "PortXmitConstraintErrors" => counters.transmit_constraint_errors(),
            "PortRcvConstraintErrors" => counters.receive_constraint_errors(),
            "LocalLinkIntegrityErrors" => counters.local_link_integrity_errors(),
            "ExcessiveBufferOverrunErrors" => counters.excessive_buffer_overruns(),
            "VL15Dropped" => counters.vl15_dropped(),
            "PortXmitData" => counters.transmit_words(),
            "PortRcvData" => counters.receive_words(),
            "PortXmitPkts" => counters.transmit_packets(),
            "PortRcvPkts" => counters.receive_packets(),
            "PortXmitWait" => counters.transmit_wait(),
        ];
        // For QP1Dropped, which ibsim leaves at zero, libibmad reads the bytes of VL15Dropped.
        assert_agree(&printed, ours, &["CounterSelect", "CounterSelect2", "QP1Dropped"]);
        assert_eq!(counters.qp1_dropped(), 0);

        let printed = preset("PortCountersExtended", "-x", 1 << 40);
        let counters = client.extended_port_counters(switch, 2).await.unwrap();
        // The last counter that ibsim can give: it sends only an attribute's first 64 bytes.
        assert_eq!(counters.multicast_transmit_packets(), (1 << 40) + 26);
        let ours = fields![
            "PortSelect" => counters.port(),
            "PortXmitData" => counters.transmit_words(),
            "PortRcvData" => counters.receive_words(),
            "PortXmitPkts" => counters.transmit_packets(),
            "PortRcvPkts" => counters.receive_packets(),
            "PortUnicastXmitPkts" => counters.unicast_transmit_packets(),
            "PortUnicastRcvPkts" => counters.unicast_receive_packets(),
            "PortMulticastXmitPkts" => counters.multicast_transmit_packets(),
            "PortMulticastRcvPkts" => counters.multicast_receive_packets(),
        ];
        assert_agree(&printed, ours, &["CounterSelect"]);

        let class = client.class_port_info(switch, Class::PERFORMANCE).await.unwrap();
        assert!(
            printed.contains(&format!("CapMask: {:#x} ", class.capability_mask())),
            "{printed}"
        );
    });
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn discovery_of_648_hosts_finds_what_ibnetdiscover_does() {
    run(async {
        let subnet = Subnet::start(&["--hosts", "648"]);
        let theirs = Wiring::of_ibnetdiscover(&subnet.run("ibnetdiscover", "--ports"));
        assert_eq!((theirs.nodes.len(), theirs.links.len()), (702, 1296));
        for node in ["h2", "spine7"] {
            let fabric =
                Client::open_with(&subnet.options(node)).await.unwrap().discover().await.unwrap();
            assert_eq!((fabric.failures().len(), fabric.links().len()), (0, 1296));
            assert_eq!(Wiring::of(&fabric), theirs);
        }
    });
}
