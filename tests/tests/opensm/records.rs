//! The subnet administrator's records, against saquery.

use rdma_mad::attributes::*;
use rdma_mad::{Client, ErrorKind, Gid, Guid, Mtu};
use rdma_tests::{Subnet, run};

use crate::fields::{assert_agree, exactly, fields, mtu_code, port_fields};
use crate::{guid, lid, switch_guid};

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn node_records_agree_and_every_component_selects() {
    run(async {
        let subnet = Subnet::start(&[]);
        let client = subnet.client().await;
        for guid in (1..=4).map(guid).chain((0..3).map(switch_guid)) {
            let node = client.node_record(guid).await.unwrap();
            let ours = fields![
                "lid" => node.lid(),
                "reserved" => node.reserved(),
                "base_version" => node.base_version(),
                "class_version" => node.class_version(),
                "node_type" => node.node_type(),
                "num_ports" => node.port_count(),
                "sys_guid" => node.system_image_guid(),
                "node_guid" => node.node_guid(),
                "port_guid" => node.port_guid(),
                "partition_cap" => node.partition_capacity(),
                "device_id" => node.device_id(),
                "revision" => node.revision(),
                "port_num" => node.local_port(),
                "vendor_id" => node.vendor_id(),
                "NodeDescription" => node.description(),
            ];
            assert_agree(&subnet.run("saquery", &format!("NR {}", node.lid())), ours, &[]);
            assert_eq!(node.port_guid(), guid);
        }

        let node = client.node_record(guid(3)).await.unwrap();
        let query = NodeRecord::query()
            .lid(node.lid())
            .reserved(0)
            .base_version(1)
            .class_version(1)
            .node_type(NodeType::CHANNEL_ADAPTER)
            .port_count(1)
            .system_image_guid(node.system_image_guid())
            .node_guid(node.node_guid())
            .port_guid(guid(3))
            .partition_capacity(node.partition_capacity())
            .device_id(node.device_id())
            .revision(node.revision())
            .local_port(1)
            .vendor_id(node.vendor_id())
            .description("h3");
        assert_eq!(query.component_mask(), 0x7fff);
        assert_eq!(client.get_table(query).await.unwrap(), [node]);
        let h3 = || NodeRecord::query().port_guid(guid(3));
        for wrong in [
            h3().lid(lid(&client, guid(4)).await),
            h3().base_version(2),
            h3().class_version(2),
            h3().node_type(NodeType::ROUTER),
            h3().port_count(2),
            h3().system_image_guid(Guid::new(1)),
            h3().node_guid(Guid::new(1)),
            h3().port_guid(Guid::new(1)),
            h3().partition_capacity(1),
            h3().device_id(1),
            h3().revision(1),
            h3().local_port(2),
            h3().vendor_id(1),
            h3().description("h4"),
        ] {
            assert_eq!(client.get_table(wrong.clone()).await.unwrap(), [], "{wrong}");
        }
    });
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn none_several_and_a_cut_table_are_distinct_errors() {
    run(async {
        let subnet = Subnet::start(&[]);
        let client = subnet.client().await;
        let all = NodeRecord::query;
        assert_eq!(client.node_record(guid(9)).await.unwrap_err().kind(), ErrorKind::NoRecord);
        assert_eq!(client.get(all()).await.unwrap_err().kind(), ErrorKind::TooManyRecords);
        assert_eq!(client.get_table(all()).await.unwrap_err().kind(), ErrorKind::Truncated);
    });
}

/// Three PathRecords reach into the 32 bytes that ibsim's shim drops when it reads.
#[test]
#[ignore = "needs ibsim and OpenSM"]
fn a_table_that_just_fits_is_whole() {
    run(async {
        let subnet = Subnet::start(&["--hosts", "1"]);
        let client = Client::open_with(&subnet.options("h1")).await.unwrap();
        let source = lid(&client, guid(1)).await;
        let from_here = || PathRecord::query().source_lid(source);
        let paths = client.get_table(from_here()).await.unwrap();
        assert_eq!(paths.len(), 3);
        for path in paths {
            let alone = client.get(from_here().destination_lid(path.destination_lid())).await;
            assert_eq!(alone.unwrap(), path);
        }
    });
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn path_port_link_guid_and_class_records_agree() {
    run(async {
        let subnet = Subnet::start(&[]);
        let client = subnet.client().await;
        let (host, switch) = (lid(&client, guid(4)).await, lid(&client, switch_guid(0)).await);
        let saquery = |arguments: String| subnet.run("saquery", &arguments);

        let local = client.local_port().await.unwrap();
        let query = PathRecord::query().source_gid(local.gid()).destination_lid(host);
        let path = client.get(query.clone()).await.unwrap();
        let ours = fields![
            "service_id" => path.service_id(),
            "dgid" => path.destination_gid(),
            "sgid" => path.source_gid(),
            "dlid" => path.destination_lid(),
            "slid" => path.source_lid(),
            "hop_flow_raw" => u32::from(path.raw_traffic()) << 31
                | path.flow_label() << 8
                | u32::from(path.hop_limit()),
            "tclass" => path.traffic_class(),
            "num_path_revers" => u8::from(path.reversible()) << 7 | path.path_count(),
            "pkey" => path.p_key(),
            "qos_class" => path.qos_class(),
            "sl" => path.service_level(),
            "mtu" => mtu_code(path.mtu()),
            "rate" => exactly(path.rate().code()),
            "pkt_life" => exactly(path.packet_lifetime().code()),
            "preference" => path.preference(),
        ];
        let printed = saquery(format!("-p --src-to-dst {}:{host}", local.lid().unwrap()));
        assert_agree(&printed, ours, &["resv2"]);
        let narrow = client.get(query.clone().mtu(Select::Exactly(Mtu::MIN))).await.unwrap();
        assert_eq!(narrow.mtu(), Some(Mtu::MIN));
        assert_eq!(
            client.get_table(query.rate(Select::GreaterThan(path.rate()))).await.unwrap(),
            []
        );

        for (lid, number) in [(host, 1), (switch, 2)] {
            let query = PortInfoRecord::query().end_port_lid(lid).port(number);
            let port = client.get(query).await.unwrap();
            let mut ours = fields!["EndPortLid" => port.end_port_lid(), "PortNum" => port.port()];
            ours.extend([fields!["Options" => port.options()], port_fields!(port)].concat());
            assert_agree(&saquery(format!("PIR {lid}/{number}")), ours, &["Mkey"]);
        }

        let links = client.get_table(LinkRecord::query().from_lid(switch)).await.unwrap();
        let ours = links.iter().flat_map(|link| {
            fields![
                "FromLID" => link.from_lid(),
                "FromPort" => link.from_port(),
                "ToPort" => link.to_port(),
                "ToLID" => link.to_lid(),
            ]
        });
        assert_agree(&saquery(format!("LR {switch}")), ours.collect(), &[]);
        assert_eq!(client.get_table(LinkRecord::query()).await.unwrap().len(), 12);

        let block = client.get(GuidInfoRecord::query().lid(host).block(0)).await.unwrap();
        let mut ours = fields!["LID" => block.lid(), "Block" => block.block()];
        ours.extend(
            (0..).zip(block.guids()).map(|(i, guid)| (format!("GUID {i}"), guid.to_string())),
        );
        assert_agree(&saquery(format!("GIR {host}/0")), ours, &[]);

        let class = client.get(ClassPortInfo::query()).await.unwrap();
        let word = |class: u8, level: u8, label: u32| {
            u32::from(class) << 24 | u32::from(level) << 20 | label
        };
        let ours = fields![
            "Base version" => class.base_version(),
            "Class version" => class.class_version(),
            "Capability mask" => class.capability_mask(),
            "Capability mask 2" => class.capability_mask_2(),
            "Response time value" => class.response_time(),
            "Redirect GID" => class.redirect_gid(),
            "Redirect TC/SL/FL" => word(
                class.redirect_traffic_class(),
                class.redirect_service_level(),
                class.redirect_flow_label(),
            ),
            "Redirect LID" => class.redirect_lid(),
            "Redirect PKey" => class.redirect_p_key(),
            "Redirect QP" => class.redirect_queue_pair(),
            "Redirect QKey" => class.redirect_q_key(),
            "Trap GID" => class.trap_gid(),
            "Trap TC/SL/FL" =>
                word(class.trap_traffic_class(), class.trap_service_level(), class.trap_flow_label()),
            "Trap LID" => class.trap_lid(),
            "Trap PKey" => class.trap_p_key(),
            "Trap HL/QP" => word(class.trap_hop_limit(), 0, class.trap_queue_pair()),
            "Trap QKey" => class.trap_q_key(),
        ];
        assert_agree(&saquery("-c".into()), ours, &[]);
    });
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn a_group_is_created_joined_and_left() {
    run(async {
        let subnet = Subnet::start(&[]);
        // OpenSM's default key, without which it hides a group's members.
        let client = Client::open_with(&subnet.options("h2").sm_key(1)).await.unwrap();
        let gid: Gid = "ff12::42".parse().unwrap();
        let group = || McMemberRecord::query().group_gid(gid);
        assert_eq!(client.join(group()).await.unwrap_err().status(), Some(0x0600));

        let complete = group().q_key(0x1234).p_key(0xffff).service_level(3).flow_label(0x56789);
        let joined = client.join(complete.traffic_class(7).hop_limit(9)).await.unwrap();
        let member = client.get(group()).await.unwrap();
        assert_eq!((member.port_gid(), member.q_key()), (joined.port_gid(), 0x1234));
        let ours = fields![
            "MGID" => member.group_gid(),
            "PortGid" => member.port_gid(),
            "qkey" => member.q_key(),
            "mlid" => member.group_lid(),
            "mtu" => mtu_code(member.mtu()),
            "TClass" => member.traffic_class(),
            "pkey" => member.p_key(),
            "rate" => exactly(member.rate().code()),
            "pkt_life" => exactly(member.packet_lifetime().code()),
            "SL" => member.service_level(),
            "FlowLabel" => member.flow_label(),
            "HopLimit" => member.hop_limit(),
            "Scope" => member.scope(),
            "JoinState" => member.join_state().bits(),
            "ProxyJoin" => member.proxy_join(),
        ];
        assert_agree(&subnet.run("saquery", &format!("MCMR --smkey 1 --mgid {gid}")), ours, &[]);

        client.leave(&joined).await.unwrap();
        assert_eq!(client.get(group()).await.unwrap_err().kind(), ErrorKind::NoRecord);
        assert_eq!(client.leave(&joined).await.unwrap_err().kind(), ErrorKind::Rejected);
    });
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn a_service_is_registered_found_and_deleted() {
    run(async {
        let subnet = Subnet::start(&[]);
        let (client, other) =
            (subnet.client().await, Client::open_with(&subnet.options("h3")).await.unwrap());
        let by_name = || ServiceRecord::query().name("storage");
        let offer = by_name()
            .service_id(0x1122_3344_5566_7788)
            .data_8(std::array::from_fn(|i| i as u8 + 1))
            .data_16(std::array::from_fn(|i| i as u16 + 0x100))
            .data_32([0x1_0000, 2, 3, 4])
            .data_64([1 << 40, 5]);
        client.register_service(offer).await.unwrap();

        let service = other.get(by_name()).await.unwrap();
        assert_eq!(service.gid(), client.local_port().await.unwrap().gid());
        let mut ours = fields![
            "ServiceID" => service.service_id(),
            "ServiceGID" => service.gid(),
            "ServiceP_Key" => service.p_key(),
            "ServiceLease" => service.lease(),
            "ServiceName" => service.name(),
        ];
        for (bits, values) in [
            (8, service.data_8().map(u64::from).to_vec()),
            (16, service.data_16().map(u64::from).to_vec()),
            (32, service.data_32().map(u64::from).to_vec()),
            (64, service.data_64()[..1].to_vec()),
        ] {
            let labels = (1..).map(|index| format!("ServiceData{bits}.{index}"));
            ours.extend(labels.zip(values.iter().map(u64::to_string)));
        }
        // ibsim's shim hands OpenSM and saquery only a datagram's first 224 bytes.
        assert_agree(&subnet.run("saquery", "SR"), ours, &["ServiceKey", "ServiceData64.2"]);
        assert_eq!(service.data_64()[0], 1 << 40);

        client.delete_service(&service).await.unwrap();
        assert_eq!(other.get(by_name()).await.unwrap_err().kind(), ErrorKind::NoRecord);
    });
}
