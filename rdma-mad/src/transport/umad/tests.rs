use std::fs;

use rdma_core::{Gid, Lid};
use tempfile::TempDir;

use super::*;

/// A `/sys/class` with a RoCE port, and an adapter whose second InfiniBand port is active.
fn classes() -> TempDir {
    let root = TempDir::new().unwrap();
    write(&root, "infiniband_mad/abi_version", "5");
    for (node, device, port, link_layer, state) in [
        ("umad0", "mlx5_0", 1, "Ethernet", "4: ACTIVE"),
        ("umad1", "mlx5_1", 1, "InfiniBand", "2: INIT"),
        ("umad2", "mlx5_1", 2, "InfiniBand", "4: ACTIVE"),
        ("issm2", "mlx5_1", 2, "InfiniBand", "4: ACTIVE"),
    ] {
        write(&root, &format!("infiniband_mad/{node}/ibdev"), device);
        write(&root, &format!("infiniband_mad/{node}/port"), &port.to_string());
        write(&root, &format!("infiniband/{device}/ports/{port}/link_layer"), link_layer);
        write(&root, &format!("infiniband/{device}/ports/{port}/state"), state);
    }
    for (name, text) in [
        ("lid", "0x1a"),
        ("sm_lid", "0x10"),
        ("sm_sl", "3"),
        ("gids/0", "fe80:0000:0000:0000:0002:c903:00a1:b2c3"),
        ("pkeys/0", "0x8002"),
        ("pkeys/1", "0x7fff"),
        ("pkeys/2", "0xffff"),
        ("pkeys/3", "0x0005"),
    ] {
        write(&root, &format!("infiniband/mlx5_1/ports/2/{name}"), text);
    }
    let roce = [("fe80::1", "RoCE v2"), ("fd00::1", "IB/RoCE v1"), ("fd00::1", "RoCE v2")];
    for (index, (gid, kind)) in roce.into_iter().enumerate() {
        write(&root, &format!("infiniband/mlx5_0/ports/1/gids/{index}"), gid);
        write(&root, &format!("infiniband/mlx5_0/ports/1/gid_attrs/types/{index}"), kind);
    }
    root
}

fn write(root: &TempDir, name: &str, text: &str) {
    let path = root.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{text}\n")).unwrap();
}

fn choose(root: &TempDir, device: Option<&str>, number: Option<u8>) -> Result<SysfsPort> {
    SysfsPort::choose(root.path(), device, number)
}

#[test]
fn the_active_infiniband_port_is_chosen_and_read() {
    let root = classes();
    let chosen = choose(&root, None, None).unwrap();
    let port = chosen.describe().unwrap();
    assert_eq!((chosen.node.as_str(), port.device(), port.number()), ("umad2", "mlx5_1", 2));
    assert_eq!((port.lid(), port.guid().get()), (Some(Lid::new(26)), 0x0002_c903_00a1_b2c3));
    assert_eq!(port.gid().to_string(), "fe80::2:c903:a1:b2c3");
    assert_eq!(port.subnet_manager().unwrap(), Address::from(Lid::new(16)).with_service_level(3));
}

#[test]
fn each_reason_for_having_no_manager_has_its_own_error() {
    let root = classes();
    let kind = |device, number| {
        let port = choose(&root, device, number).and_then(|port| port.describe());
        port.and_then(|port| port.subnet_manager()).unwrap_err().kind()
    };
    assert_eq!(kind(Some("mlx5_0"), None), ErrorKind::EthernetPort);
    assert_eq!(kind(None, Some(1)), ErrorKind::NoSubnetManager);
    assert_eq!(kind(Some("mlx5_0"), Some(2)), ErrorKind::NoDevice);
    let unknown = choose(&root, Some("../x"), None).unwrap_err().to_string();
    assert!(unknown.ends_with("port 1 of mlx5_0, port 1 of mlx5_1, port 2 of mlx5_1"), "{unknown}");

    let port = choose(&root, None, None).unwrap();
    write(&root, "infiniband_mad/abi_version", "6");
    assert_eq!(kind(None, None), ErrorKind::Unsupported);
    fs::remove_dir_all(root.path()).unwrap();
    assert_eq!(kind(None, None), ErrorKind::NoDevice);
    assert_eq!(port.describe().unwrap_err().kind(), ErrorKind::DeviceLost);
}

#[test]
fn a_p_key_is_looked_up_and_full_membership_preferred() {
    let root = classes();
    let mut addressing = Addressing::new(choose(&root, None, None).unwrap());
    let peer = Address::from(Lid::new(4));
    let mut index = |to| addressing.header(Class::PERFORMANCE, &to).map(|head| head.p_key_index);
    assert_eq!(index(peer).unwrap(), 2);
    assert_eq!(index(peer.with_p_key(2)).unwrap(), 0);
    assert_eq!(index(peer.with_p_key(0x8005)).unwrap(), 3);
    assert_eq!(index(peer.with_p_key(9)).unwrap_err().kind(), ErrorKind::PermissionDenied);
}

#[test]
fn roce_sends_only_by_gid_and_from_one_of_the_same_scope() {
    let root = classes();
    let mut addressing = Addressing::new(choose(&root, Some("mlx5_0"), None).unwrap());
    let gid = |text: &str| Address::from(text.parse::<Gid>().unwrap());
    let mut index = |class, to| {
        addressing.header(class, &to).map(|header| header.gid_index).map_err(|error| error.kind())
    };
    assert_eq!(index(Class::PERFORMANCE, gid("fd00::9")), Ok(2));
    assert_eq!(index(Class::PERFORMANCE, gid("fe80::9")), Ok(0));
    assert_eq!(index(Class::PERFORMANCE, gid("192.0.2.9")), Err(ErrorKind::InvalidInput));
    assert_eq!(index(Class::PERFORMANCE, Lid::new(4).into()), Err(ErrorKind::EthernetPort));
    assert_eq!(index(Class::SUBNET_MANAGEMENT, gid("fd00::9")), Err(ErrorKind::EthernetPort));
}

#[test]
fn the_sa_gets_a_global_route_header_only_from_a_port_that_needs_one() {
    let root = classes();
    let sa_gid: Gid = "fe80::200:0:0:2".parse().unwrap();
    for (needs_header, expected) in
        [(false, vec![None, None]), (true, vec![None, Some(sa_gid), Some(sa_gid)])]
    {
        let mut addressing = Addressing::new(choose(&root, None, None).unwrap());
        let mut attempts = Vec::new();
        for _ in 0..2 {
            let class = Class::SUBNET_ADMINISTRATION;
            let header = addressing.header(class, &Lid::new(16).into()).unwrap();
            let kernel = |header: &Header| {
                assert_eq!(header.lid.get(), 16);
                attempts.push(addressing::source(header).gid());
                if needs_header && header.has_gid == 0 { Err(Errno::INVAL.into()) } else { Ok(()) }
            };
            addressing.write(class, header, kernel).unwrap();
        }
        assert_eq!(attempts, expected);
    }
}

#[test]
fn either_device_of_a_multi_plane_adapter_brings_the_other() {
    let root = classes();
    let nodes = |device| {
        let (port, smi) = choose(&root, device, None).unwrap().pair(root.path());
        (port.node, smi.map(|smi| smi.node))
    };
    write(&root, "infiniband/mlx5_1/ports/2/cap_mask", "0xa751ec48");
    for (node, device, port, state, guid) in [
        ("umad3", "smi0", 1, "4: ACTIVE", "ffff"),
        ("umad4", "smi1", 1, "1: DOWN", "b2c3"),
        ("umad5", "smi1", 2, "4: ACTIVE", "b2c3"),
    ] {
        write(&root, &format!("infiniband_mad/{node}/ibdev"), device);
        write(&root, &format!("infiniband_mad/{node}/port"), &port.to_string());
        let gid = format!("fe80::2:c903:a1:{guid}");
        for (name, text) in [("state", state), ("cap_mask", "0xa751e848"), ("gids/0", &gid)] {
            write(&root, &format!("infiniband/{device}/ports/{port}/{name}"), text);
        }
    }
    for device in [None, Some("mlx5_1"), Some("smi1")] {
        assert_eq!(nodes(device), ("umad2".into(), Some("umad5".into())), "{device:?}");
    }
    assert_eq!(nodes(Some("smi0")), ("umad3".into(), None));
}
