//! `rdmactl devices`

use std::fmt;
use std::os::unix::net::UnixDatagram;

use rdma_async::{Device, GidEntry, Port};
use serde::Serialize;

use crate::Outcome;
use crate::output::Format;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    format: Format,
}

pub fn run(arguments: &Arguments) -> Outcome {
    let devices = Device::list().iter().map(DeviceReport::new).collect::<Result<_, _>>()?;
    arguments.format.print(&Report(devices))
}

#[derive(Serialize)]
struct Report(Vec<DeviceReport>);

#[derive(Serialize)]
struct DeviceReport {
    name: String,
    provider: String,
    guid: String,
    numa_node: Option<u32>,
    capabilities: Vec<String>,
    ports: Vec<PortReport>,
}

#[derive(Serialize)]
struct PortReport {
    number: u8,
    state: String,
    link_layer: String,
    mtu: usize,
    lid: Option<u16>,
    gids: Vec<GidReport>,
}

#[derive(Serialize)]
struct GidReport {
    index: u32,
    gid: String,
    kind: String,
    interface: Option<String>,
}

impl DeviceReport {
    fn new(device: &Device) -> rdma_async::Result<Self> {
        Ok(Self {
            name: device.name().to_owned(),
            provider: device.provider().to_string(),
            guid: device.guid().to_string(),
            numa_node: device.numa_node(),
            capabilities: device
                .capabilities()
                .iter_names()
                .map(|(name, _)| name.to_lowercase())
                .collect(),
            ports: device.ports()?.iter().map(PortReport::new).collect(),
        })
    }
}

impl PortReport {
    fn new(port: &Port) -> Self {
        let gid = |entry: &GidEntry| GidReport {
            index: entry.index(),
            gid: entry.gid().to_string(),
            kind: entry.kind().to_string(),
            interface: entry.interface_index().and_then(interface_name),
        };
        Self {
            number: port.number(),
            state: port.state().to_string(),
            link_layer: port.link_layer().to_string(),
            mtu: port.mtu().bytes(),
            lid: port.lid().map(|lid| lid.get()),
            gids: port.gids().iter().map(gid).collect(),
        }
    }
}

fn interface_name(index: u32) -> Option<String> {
    rustix::net::netdevice::index_to_name(UnixDatagram::unbound().ok()?, index).ok()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, DeviceReport { name, provider, guid, numa_node, capabilities, ports }) in
            self.0.iter().enumerate()
        {
            let gap = if index == 0 { "" } else { "\n\n" };
            write!(f, "{gap}{} ({provider}), GUID {guid}", name.escape_debug())?;
            numa_node.map_or(Ok(()), |node| write!(f, ", NUMA node {node}"))?;
            write!(f, "\n  capabilities: {}", capabilities.join(", "))?;
            for PortReport { number, state, link_layer, mtu, lid, gids } in ports {
                write!(f, "\n  port {number}: {state}, {link_layer}, MTU {mtu}")?;
                lid.map_or(Ok(()), |lid| write!(f, ", LID {lid}"))?;
                for GidReport { index, gid, kind, interface } in gids {
                    write!(f, "\n    GID {index}: {gid} ({kind})")?;
                    interface
                        .iter()
                        .try_for_each(|name| write!(f, " on {}", name.escape_debug()))?;
                }
            }
        }
        Ok(())
    }
}
