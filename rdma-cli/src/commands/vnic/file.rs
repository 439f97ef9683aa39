//! The configuration file.

use std::collections::HashSet;

use rdma_async::vnic::{
    Cast, ExtendedLid, MacEntry, MacTable, Peers, PortConfig, ServiceClass, Switchboard,
};
use rdma_async::{Mac, Mtu};
use serde::Deserialize;
use toml::Spanned;

use super::plan::{DEFAULT_SWITCH, Plan};
use super::source::{Source, Text};
use super::values::{
    EthernetMtu, GroupLid, Host, Manager, Number, PeerAddress, PortLid, Size, SwitchId,
};

type At<T> = Spanned<Text<T>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    listen: At<Host>,
    device: Option<Spanned<String>>,
    path_mtu: Option<At<Size<256, 4096>>>,
    manager: Option<Text<Manager>>,
    #[serde(default)]
    peer: Vec<Spanned<Peer>>,
    #[serde(default)]
    group: Vec<Group>,
    port: Spanned<Vec<Port>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Peer {
    lid: At<PortLid>,
    address: At<PeerAddress>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    lid: At<GroupLid>,
    members: Vec<At<PortLid>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Port {
    tap: Spanned<String>,
    lid: Text<PortLid>,
    switch: Option<At<SwitchId>>,
    forwarding: Option<bool>,
    p_key: Option<At<Number<0, 0xffff>>>,
    mac: Option<At<Mac>>,
    mtu: Option<Text<EthernetMtu>>,
    multicast_lid: Option<Text<ExtendedLid>>,
    default_lids: Option<Spanned<Vec<Text<ExtendedLid>>>>,
    routing_control: Option<Text<Number<0, 0x0777_7777>>>,
    #[serde(default)]
    class: Vec<Spanned<Class>>,
    #[serde(default)]
    mac_table: Vec<Row>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Class {
    cast: Option<CastName>,
    priority: Option<Text<Number<0, 7>>>,
    sc: Text<Number<0, 31>>,
    vl: Option<Text<Number<0, 31>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum CastName {
    Unicast,
    Multicast,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Row {
    mac: At<Mac>,
    lid: Text<ExtendedLid>,
}

pub fn plan(source: &Source) -> Result<Plan, String> {
    let file: File = source.parse()?;
    let mut plan = Plan::new(source.locate(&file.listen, file.listen.get_ref().0));
    plan.device = file.device.as_ref().map(|name| source.locate(name, name.get_ref().clone()));
    plan.manager = file.manager.map(|manager| manager.0.0);
    if let Some(at) = &file.path_mtu {
        let bytes = at.get_ref().0.0 as usize;
        let mtu = Mtu::at_most(bytes).filter(|mtu| mtu.bytes() == bytes);
        plan.path_mtu =
            Some(mtu.ok_or_else(|| source.error_at(at, "write 256, 512, 1024, 2048 or 4096"))?);
    }
    add_peers(source, &file, &mut plan)?;

    let ports = file.port.get_ref();
    if !(1..=Switchboard::MAX_PORTS).contains(&ports.len()) {
        return Err(
            source.error_at(&file.port, format!("give 1 to {} ports", Switchboard::MAX_PORTS))
        );
    }
    for port in ports {
        let (name, config) = (port.tap.get_ref(), config(source, port)?);
        for (other, its) in &plan.ports {
            let id = config.switch_id();
            if other.value == *name {
                return Err(
                    source.error_at(&port.tap, format!("two ports have the interface {name:?}"))
                );
            } else if its.switch_id() == id && its.is_forwarding() && config.is_forwarding() {
                let problem = format!(
                    "{:?} is already on switch {id}; give each port its own `switch`",
                    other.value
                );
                return Err(match &port.switch {
                    Some(switch) => source.error_at(switch, problem),
                    None => source.error_at(&port.tap, problem),
                });
            }
        }
        plan.ports.push((source.locate(&port.tap, name.clone()), config));
    }
    Ok(plan)
}

fn add_peers(source: &Source, file: &File, plan: &mut Plan) -> Result<(), String> {
    let too_many = format!("there can be at most {}", Peers::MAX);
    if let Some(peer) = file.peer.get(Peers::MAX) {
        return Err(source.error_at(peer, too_many));
    } else if let Some(group) = file.group.get(Peers::MAX) {
        return Err(source.error_at(&group.lid, too_many));
    }
    for Peer { lid, address } in file.peer.iter().map(Spanned::get_ref) {
        let is_repeated = plan.has_peer(lid.get_ref().0.0);
        plan.add_peer(lid.get_ref().0.0, address.get_ref().0).map_err(|problem| {
            if is_repeated {
                source.error_at(lid, problem)
            } else {
                source.error_at(address, problem)
            }
        })?;
    }
    let mut groups = HashSet::new();
    for Group { lid, members } in &file.group {
        if !groups.insert(lid.get_ref().0.0) {
            return Err(source.error_at(lid, "two groups have this LID"));
        }
        let lid_of = |member: &At<PortLid>| member.get_ref().0.0;
        if let Some(unknown) = members.iter().find(|member| !plan.has_peer(lid_of(member))) {
            return Err(
                source.error_at(unknown, format!("no peer has the LID {}", lid_of(unknown)))
            );
        }
        plan.peers =
            std::mem::take(&mut plan.peers).group(lid.get_ref().0.0, members.iter().map(lid_of));
    }
    Ok(())
}

fn config(source: &Source, port: &Port) -> Result<PortConfig, String> {
    let switch = port.switch.as_ref().map_or(DEFAULT_SWITCH, |id| id.get_ref().0.0 as u16);
    let mut config = PortConfig::new(port.lid.0.0, switch)
        .with_forwarding(port.forwarding.unwrap_or(true))
        .with_routing_control(port.routing_control.map_or(0, |word| word.0.0))
        .with_mac_table(mac_table(source, &port.mac_table)?);
    if let Some(key) = &port.p_key {
        config = config.with_p_key(key.get_ref().0.0 as u16);
        if config.p_key() & 0x7fff == 0 {
            return Err(source.error_at(key, "this names no partition; the default one is 0xffff"));
        }
    }
    if let Some(mac) = &port.mac {
        config = config.with_mac(mac.get_ref().0);
        if config.mac().is_multicast() || config.mac() == Mac::default() {
            return Err(
                source.error_at(mac, format!("{} is not one station's address", config.mac()))
            );
        }
    }
    if let Some(Text(Size(mtu))) = port.mtu {
        config = config.with_mtu(mtu as u16);
    }
    if let Some(Text(lid)) = port.multicast_lid {
        config = config.with_multicast_lid(lid).with_default_lids([lid; _]);
    }
    if let Some(at) = &port.default_lids {
        let lids = at.get_ref();
        if lids.len() > config.default_lids().len() {
            return Err(source.error_at(at, format!("give at most 16 LIDs, not {}", lids.len())));
        }
        let all = std::array::from_fn(|index| lids.get(index).map(|lid| lid.0).unwrap_or_default());
        config = config.with_default_lids(all).with_default_mask(((1u32 << lids.len()) - 1) as u16);
    }
    with_classes(source, &port.class, config)
}

fn with_classes(
    source: &Source,
    classes: &[Spanned<Class>],
    mut config: PortConfig,
) -> Result<PortConfig, String> {
    let mut seen = HashSet::new();
    for at in classes {
        let Class { cast, priority, sc, vl } = at.get_ref();
        let priority = priority.map(|priority| priority.0.0 as u8);
        let class = ServiceClass::new(sc.0.0 as u8, vl.map_or(0, |vl| vl.0.0 as u8));
        let class = class.map_err(|error| source.error_at(at, error))?;
        let casts: &[_] = match cast {
            Some(CastName::Unicast) => &[Cast::Unicast],
            Some(CastName::Multicast) => &[Cast::Multicast],
            None => &[Cast::Unicast, Cast::Multicast],
        };
        for &cast in casts {
            if !seen.insert((cast, priority)) {
                return Err(source.error_at(at, "an earlier class is for the same frames"));
            }
            config = config.with_class(cast, priority, class);
        }
    }
    Ok(config)
}

fn mac_table(source: &Source, rows: &[Row]) -> Result<MacTable, String> {
    let mut seen = HashSet::new();
    if let Some(row) = rows.iter().find(|row| !seen.insert(row.mac.get_ref().0)) {
        return Err(source.error_at(&row.mac, "an earlier row has this address"));
    }
    let entries: Vec<_> =
        rows.iter().map(|row| MacEntry::new(row.mac.get_ref().0, row.lid.0)).collect();
    let mut table = MacTable::new();
    table.set(0, &entries).map_err(|error| source.error_at(&rows[MacTable::ROWS].mac, error))?;
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../../../vnic.toml");

    fn read(text: &str) -> Result<Plan, String> {
        plan(&Source::new("vnic.toml".into(), text.into()))
    }

    #[test]
    fn the_sample_sets_every_key() {
        assert_sample_values(read(SAMPLE).unwrap());
    }

    #[test]
    fn the_released_sample_still_reads_in_full() {
        let stored = include_str!("../../../../tests/compatibility/fixtures/0a88953/vnic.toml");
        assert_sample_values(read(stored).unwrap());
    }

    fn assert_sample_values(plan: Plan) {
        assert!([2, 0x1a].iter().all(|&lid| plan.has_peer(ExtendedLid::new(lid).unwrap())));
        assert_eq!(plan.listen.value.to_string(), "10.0.0.1:4791");
        assert_eq!(
            (plan.device.unwrap().value, plan.path_mtu.unwrap().bytes()),
            ("soft".into(), 1024)
        );
        assert_eq!(plan.manager.unwrap().to_ip().to_string(), "10.0.0.9");
        let [(_, plain), (name, port)] = &plan.ports[..] else { panic!("not two ports") };
        assert_eq!(format!("{plain:?}"), format!("{:?}", PortConfig::new(plain.lid(), 1)));
        assert_eq!(
            (&*name.value, port.switch_id(), port.p_key(), port.mtu()),
            ("vnic1", 0x123, 0x8001, 900)
        );
        assert_eq!(port.mac().to_string(), "00:11:22:33:44:0a");
        assert_eq!((port.multicast_lid().get(), port.routing_control()), (0xf0_0002, 0x0765_4321));
        assert_eq!((port.default_mask(), port.default_lids()[1].get()), (0b11, 0x1a));
        assert_eq!(port.mac_table().get(0).unwrap().dlid().get(), 0x1a);
        let sc = |cast, priority| port.class(cast, priority).sc();
        assert_eq!([sc(Cast::Unicast, None), sc(Cast::Multicast, None)], [1, 1]);
        assert_eq!([sc(Cast::Unicast, Some(5)), sc(Cast::Multicast, Some(5))], [13, 0]);
        assert_eq!(port.class(Cast::Unicast, Some(5)).vl(), 2);
    }

    #[test]
    fn windows_text_and_other_spellings_read_the_same() {
        let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
        let spelled = ["0x1A", "26", "\"0X1a\"", "\"26\""].map(|lid| SAMPLE.replace("0x1a", lid));
        for text in spelled.into_iter().chain([
            windows,
            SAMPLE.replace("44:0a", "44:0A"),
            SAMPLE.replace("1024", "\"1K\""),
        ]) {
            assert_eq!(format!("{:?}", read(&text)), format!("{:?}", read(SAMPLE)));
        }
    }

    #[test]
    fn a_mistake_names_its_line_and_key() {
        for (good, bad, key, words) in [
            ("\"10.0.0.1\"", "\"0.0.0.0\"", "listen", "one host"),
            ("\"10.0.0.1\"", "10.0.0.1", "listen", ""),
            ("path_mtu = 1024", "path_mtu = 1500", "path_mtu", "2048"),
            ("path_mtu", "pathmtu", "pathmtu", "`path_mtu`"),
            ("lid = 0x1a\n", "lid = 2\n", "peer.lid", "two peers"),
            ("\"10.0.0.2\"", "\"fd00::2\"", "peer.address", "IP version"),
            ("lid = 0xf00002", "lid = 7", "group.lid", "0xf00000"),
            ("members = [2,", "members = [9,", "group.members", "LID 9"),
            ("lid = 1\n", "lid = 0\n", "port.lid", "from 1"),
            ("lid = 1\n", "lid = 1.5\n", "port.lid", "whole number"),
            ("\"vnic1\"", "\"vnic0\"", "port.tap", "two ports"),
            ("0x123", "1", "port.switch", "already on switch 1"),
            ("0x123", "4096", "port.switch", "4095"),
            ("0x8001", "0x8000", "port.p_key", "partition"),
            ("\"00:11:22:33:44:0a", "\"01:11:22:33:44:0a", "port.mac", "station"),
            ("mtu = 900", "mtu = -1", "port.mtu", "68"),
            (
                "default_lids = [2,",
                &format!("default_lids = [{}", "2,".repeat(16)),
                "port.default_lids",
                "17",
            ),
            ("sc = 13", "sc = 32", "port.class.sc", "31"),
            ("cast = \"unicast\", priority = 5, ", "", "port.class", "same frames"),
            ("44:0b", "44:\\u001b", "port.mac_table.mac", "\\u{1b}"),
            (", lid = 0x1a }", " }", "port.mac_table", "missing key `lid`"),
        ] {
            let line = SAMPLE[..SAMPLE.find(good).unwrap()].matches('\n').count() + 1;
            let error = read(&SAMPLE.replacen(good, bad, 1).replace('\n', "\r\n")).unwrap_err();
            let place = format!("vnic.toml, line {line}, key `{key}`: ");
            assert!(error.starts_with(&place) && error.contains(words), "{bad}: {error}");
        }
        assert_eq!(read("").unwrap_err(), "vnic.toml: missing key `listen`");
    }
}
