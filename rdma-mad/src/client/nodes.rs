//! Requests to a node's own agents, which answer whether or not a subnet manager runs.

use rdma_core::Lid;

use super::Client;
use crate::attributes::{
    Attribute, ClassPortInfo, ExtendedPortCounters, MellanoxPortInfo, NodeInfo, PortCounters,
    PortInfo, SmInfo, SwitchInfo, Text,
};
use crate::error::{Error, Result};
use crate::message::{Address, Class, Destination, Method, Request};

const LINEAR_FORWARDING_TABLE: u16 = 0x19;
/// How many LIDs one block of that table covers, with a byte for each.
const LIDS_PER_BLOCK: u16 = 64;

/// # SMPs and counters
///
/// An SMP goes to a [`Lid`] or along a [`DirectedRoute`](crate::DirectedRoute).
///
/// Each of these methods fails as [any request](Client#errors) can. They only read, so cancelling
/// one has no effect.
impl Client {
    /// Reads a node's NodeInfo.
    #[doc(alias = "smp_query")]
    pub async fn node_info(&self, node: impl Into<Destination>) -> Result<NodeInfo> {
        self.smp(node.into(), 0).await
    }

    /// Reads the name that a node gives itself.
    pub async fn node_description(&self, node: impl Into<Destination>) -> Result<Text> {
        self.smp(node.into(), 0).await
    }

    /// Reads the PortInfo of one of a node's ports. On a switch, port 0 is the management port. On
    /// an adapter, it means the port through which the SMP arrived.
    pub async fn port_info(&self, node: impl Into<Destination>, port: u8) -> Result<PortInfo> {
        self.smp(node.into(), port).await
    }

    /// Reads a switch's SwitchInfo.
    pub async fn switch_info(&self, switch: impl Into<Destination>) -> Result<SwitchInfo> {
        self.smp(switch.into(), 0).await
    }

    /// Asks the subnet manager that runs behind a port for its state and priority.
    pub async fn sm_info(&self, manager: impl Into<Destination>) -> Result<SmInfo> {
        self.smp(manager.into(), 0).await
    }

    /// Reads the error and traffic counters of one of a node's ports.
    #[doc(alias("pma_query_via", "perfquery"))]
    pub async fn port_counters(&self, node: impl Into<Address>, port: u8) -> Result<PortCounters> {
        self.counters(node.into(), port).await
    }

    /// Reads the 64-bit traffic counters of one of a node's ports. A node that has none gives
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    pub async fn extended_port_counters(
        &self,
        node: impl Into<Address>,
        port: u8,
    ) -> Result<ExtendedPortCounters> {
        self.counters(node.into(), port).await
    }

    /// Asks a node which features of a management class it supports.
    pub async fn class_port_info(
        &self,
        node: impl Into<Destination>,
        class: Class,
    ) -> Result<ClassPortInfo> {
        self.read(node.into(), Request::new(class, Method::GET, ClassPortInfo::ID)).await
    }

    pub(crate) async fn mellanox_port_info(
        &self,
        node: impl Into<Destination>,
        port: u8,
    ) -> Result<MellanoxPortInfo> {
        self.smp(node.into(), port).await
    }

    /// The entry for `lid` in a switch's linear forwarding table, or `None` if the table ends
    /// before it.
    pub(crate) async fn forwarding_port(
        &self,
        switch: impl Into<Destination>,
        lid: Lid,
    ) -> Result<Option<u8>> {
        let switch = switch.into();
        if lid > self.switch_info(switch.clone()).await?.linear_fdb_top() {
            return Ok(None);
        }
        let (block, index) = (lid.get() / LIDS_PER_BLOCK, lid.get() % LIDS_PER_BLOCK);
        let request = self.smp_request(LINEAR_FORWARDING_TABLE, block.into());
        let entry = self.driver.call(switch.clone(), &request).await.and_then(|reply| {
            let entry = reply.data().get(usize::from(index)).copied();
            entry.ok_or_else(|| Error::malformed("the reply is too short"))
        });
        (entry.map(Some))
            .map_err(|error| error.during(format_args!("get the forwarding table of {switch}")))
    }

    async fn smp<A: Attribute>(&self, node: Destination, port: u8) -> Result<A> {
        self.read(node, self.smp_request(A::ID, port.into())).await
    }

    fn smp_request(&self, attribute: u16, modifier: u32) -> Request {
        Request::new(Class::SUBNET_MANAGEMENT, Method::GET, attribute)
            .modifier(modifier)
            .class_header(self.keys.m_key.to_be_bytes())
    }

    async fn counters<A: Attribute>(&self, node: Address, port: u8) -> Result<A> {
        let request = Request::new(Class::PERFORMANCE, Method::GET, A::ID).data([0, port]);
        self.read(node.into(), request).await
    }

    async fn read<A: Attribute>(&self, node: Destination, request: Request) -> Result<A> {
        let reply = self.driver.call(node.clone(), &request).await;
        (reply.and_then(|reply| A::parse(reply.data())))
            .map_err(|error| error.during(format_args!("get the {} of {node}", A::NAME)))
    }
}
