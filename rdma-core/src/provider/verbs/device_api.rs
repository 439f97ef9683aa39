//! What an adapter answers to the layers above.

#![allow(unsafe_code)]

use std::io;
use std::net::IpAddr;

use zerocopy::FromZeros;

use super::abi::*;
use super::{Device, adapter_at, addressing, counters, offered, status};
use crate::address::{DatagramAddress, Guid, Mtu};
use crate::description::{Counters, DeviceInfo, Port, PortState, Provider};
use crate::error::{Error, ErrorKind, Result};
use crate::options::DatagramOptions;
use crate::provider::api;

impl api::Device for Device {
    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            name: self.name.clone(),
            provider: Provider::Verbs,
            guid: Guid::new(u64::from_be(self.attributes.node_guid)),
            vendor_id: Some(self.vendor_id()),
            limits: self.limits(),
            capabilities: self.capabilities,
            clock: self.clock(),
        }
    }

    fn has_address(&self, address: IpAddr) -> bool {
        adapter_at((address, 0).into()).is_ok_and(|(name, _)| name == self.name)
    }

    fn add_counters(&self, sum: &mut Counters) {
        (sum.retransmissions, sum.rnr_waits) = counters::read(&self.name).unzip();
    }

    fn ports(&self) -> Result<Vec<Port>> {
        let query = || {
            let numbers = 1..=self.attributes.phys_port_cnt;
            let ports = numbers.clone().map(|number| self.query_port(number));
            let ports = ports.collect::<io::Result<Vec<_>>>()?;
            let gids =
                self.gid_table(ports.iter().map(|port| port.gid_tbl_len.max(0) as usize).sum())?;
            Ok(numbers
                .zip(ports)
                .map(|(number, port)| self.describe(number, &port, &gids))
                .collect())
        };
        query().map_err(|error: io::Error| {
            Error::os(format_args!("query {}'s ports", self.name), error)
        })
    }

    fn read_clock(&self) -> Result<u64> {
        let mut values =
            ibv_values_ex { comp_mask: IBV_VALUES_MASK_RAW_CLOCK, ..FromZeros::new_zeroed() };
        offered(self.extensions.query_rt_values)
            // SAFETY: the context is open, and the values are a whole struct.
            .and_then(|query| status(unsafe { query(self.context.as_ptr(), &mut values) }))
            .and_then(|()| {
                offered((values.comp_mask & IBV_VALUES_MASK_RAW_CLOCK != 0).then_some(values.ticks))
            })
            .map_err(|error| Error::os(format_args!("read the clock of {}", self.name), error))
    }

    fn check_transport(&self) -> Result<()> {
        let reason = match self.transport {
            IBV_TRANSPORT_IB => return Ok(()),
            IBV_TRANSPORT_IWARP => {
                "is an iWARP device, and only InfiniBand and RoCE are supported; switch it to RoCE \
                 if it has that mode"
            }
            _ => "has no reliable connections: like EFA, it is neither InfiniBand nor RoCE",
        };
        Err(Error::new(ErrorKind::Unsupported, format!("{} {reason}", self.name)))
    }

    fn check_queue_pairs(&self) -> Result<()> {
        self.check_transport()?;
        let source = |port: &Port| addressing::source_gid(port, None, None);
        let Err(error) = source(&self.port(self.choose_port(None)?)?) else { return Ok(()) };
        if self.ports()?.iter().any(|port| port.state == PortState::ACTIVE && source(port).is_ok())
        {
            return Ok(());
        }
        Err(Error::new(error.kind(), format!("{} {error}", self.name)))
    }

    fn datagram_port(&self, options: &DatagramOptions) -> Result<(DatagramAddress, Mtu)> {
        self.check_udp_port(options.udp_port)?;
        let port = self.port(self.choose_port(options.pair.port)?)?;
        let source = addressing::source_gid(&port, options.pair.gid, None)?;
        let (lid, link_layer) = (port.lid, port.link_layer);
        Ok((DatagramAddress { lid, link_layer, ..DatagramAddress::roce(source.gid, 0) }, port.mtu))
    }
}
