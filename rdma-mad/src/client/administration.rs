//! Requests to the subnet administrator.

use rdma_core::Guid;

use super::Client;
use crate::Result;
use crate::attributes::{JoinState, McMemberRecord, NodeRecord, Query, Record, ServiceRecord};
use crate::message::{Destination, Message, Method};

const DEFAULT_P_KEY: u16 = 0xffff;
const INDEFINITE_LEASE: u32 = u32::MAX;

/// # Subnet administration
impl Client {
    /// The record of the port with this GUID. Cancelling has no effect.
    pub async fn node_record(&self, port_guid: Guid) -> Result<NodeRecord> {
        self.get(NodeRecord::query().port_guid(port_guid)).await
    }

    /// The one record that matches; none and several are both errors. Cancelling has no effect.
    pub async fn get<R: Record>(&self, query: Query<R>) -> Result<R> {
        self.exchange("get the", Method::GET, query, one).await
    }

    /// Every record that matches, which may be none. Cancelling has no effect.
    ///
    /// On ibsim, a table of 200 bytes or more is [`Truncated`](crate::ErrorKind::Truncated).
    pub async fn get_table<R: Record>(&self, query: Query<R>) -> Result<Vec<R>> {
        self.exchange("get every", Method::GET_TABLE, query, Query::parse_table).await
    }

    /// Joins a multicast group. `port_gid` is the local port's and `join_state` is full membership
    /// unless set. To create the group as well, set `q_key`, `p_key`, `service_level`,
    /// `flow_label` and `traffic_class`.
    ///
    /// If cancelled, the port may have joined.
    pub async fn join(&self, mut group: Query<McMemberRecord>) -> Result<McMemberRecord> {
        if !group.has("port_gid") {
            group = group.port_gid(self.local_port().await?.gid());
        }
        if !group.has("join_state") {
            group = group.join_state(JoinState::FULL_MEMBER);
        }
        self.exchange("join the", Method::SET, group, one).await
    }

    /// Ends the membership that [`join`](Self::join) returned. If cancelled, it may have ended.
    pub async fn leave(&self, membership: &McMemberRecord) -> Result<()> {
        let query = McMemberRecord::query()
            .group_gid(membership.group_gid())
            .port_gid(membership.port_gid())
            .join_state(membership.join_state());
        self.exchange("leave the", Method::DELETE, query, |_| Ok(())).await
    }

    /// Registers a service, or replaces the one with the same id, GID and P_Key. `gid` is the local
    /// port's, `p_key` is 0xffff and `lease` is for ever unless set. [`get`](Self::get) finds it.
    ///
    /// If cancelled, it may have been registered.
    pub async fn register_service(
        &self,
        mut service: Query<ServiceRecord>,
    ) -> Result<ServiceRecord> {
        if !service.has("gid") {
            service = service.gid(self.local_port().await?.gid());
        }
        if !service.has("p_key") {
            service = service.p_key(DEFAULT_P_KEY);
        }
        if !service.has("lease") {
            service = service.lease(INDEFINITE_LEASE);
        }
        self.exchange("register the", Method::SET, service, one).await
    }

    /// Deletes the service with this record's id, GID and P_Key. If cancelled, it may be gone.
    pub async fn delete_service(&self, service: &ServiceRecord) -> Result<()> {
        let query = ServiceRecord::query()
            .service_id(service.service_id())
            .gid(service.gid())
            .p_key(service.p_key());
        self.exchange("delete the", Method::DELETE, query, |_| Ok(())).await
    }

    async fn exchange<R: Record, T>(
        &self,
        verb: &str,
        method: Method,
        query: Query<R>,
        parse: impl FnOnce(&Message) -> Result<T>,
    ) -> Result<T> {
        let request = query.to_request(method, self.keys.sm_key)?;
        let reply = self.driver.call(Destination::SubnetManager, &request).await;
        (reply.and_then(|reply| parse(&reply)))
            .map_err(|error| error.during(format_args!("{verb} {query}")))
    }
}

fn one<R: Record>(reply: &Message) -> Result<R> {
    R::parse(reply.data())
}
