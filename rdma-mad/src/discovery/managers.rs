//! Finding a fabric's subnet managers.

use futures::future::join_all;
use rdma_core::{Guid, Lid};

use super::Fabric;
use crate::attributes::SmInfo;
use crate::client::Client;
use crate::error::{Error, Result};

/// The bit of a port's capability mask that says that a subnet manager runs behind it.
const IS_SM: u32 = 1 << 1;

/// A port behind which a subnet manager runs; see [`Client::subnet_managers`].
#[derive(Clone, Debug)]
pub struct SubnetManager {
    node: Guid,
    port_guid: Guid,
    lid: Option<Lid>,
    info: Result<SmInfo>,
}

impl SubnetManager {
    /// The GUID of the manager's node, for [`Fabric::node`].
    pub fn node(&self) -> Guid {
        self.node
    }

    /// The GUID of the manager's port.
    pub fn port_guid(&self) -> Guid {
        self.port_guid
    }

    /// The LID of the manager's port, once it has one.
    pub fn lid(&self) -> Option<Lid> {
        self.lid
    }

    /// The manager's state and priority.
    ///
    /// # Errors
    ///
    /// Returns the reason why the manager gave no answer. One that hangs is
    /// [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn info(&self) -> Result<&SmInfo, &Error> {
        self.info.as_ref()
    }
}

/// # Subnet managers
impl Client {
    /// Asks every subnet manager of a fabric that this client discovered for its state. They are
    /// asked themselves, along directed routes, so the answer does not depend on a working master.
    /// They come in the order of their nodes' GUIDs.
    ///
    /// # Cancel safety
    ///
    /// This only reads, so cancelling has no effect.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # async fn run(client: rdma_mad::Client) -> rdma_mad::Result<()> {
    /// for manager in client.subnet_managers(&client.discover().await?).await {
    ///     match manager.info() {
    ///         Ok(info) => println!("{} is {}", manager.port_guid(), info.state()),
    ///         Err(error) => println!("{}: {error}", manager.port_guid()),
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    #[doc(alias = "sminfo")]
    pub async fn subnet_managers(&self, fabric: &Fabric) -> Vec<SubnetManager> {
        let mut queries = Vec::new();
        for node in fabric.nodes() {
            // Only port 0 of a switch has a capability mask.
            let end_ports = node.ports().filter(|port| !node.is_switch() || port.number == 0);
            for port in end_ports.filter(|port| port.info.capability_mask() & IS_SM != 0) {
                let Some(port_guid) = port.guid else { continue };
                queries.push(async move {
                    let info = self.sm_info(port.route.clone()).await;
                    SubnetManager { node: node.info.node_guid(), port_guid, lid: port.lid, info }
                });
            }
        }
        join_all(queries).await
    }
}
