//! Requests to the subnet administrator.

use rdma_core::Guid;

use super::Client;
use crate::attributes::{JoinState, McMemberRecord, NodeRecord, Query, Record, ServiceRecord};
use crate::error::Result;
use crate::message::{Destination, Message, Method};

const DEFAULT_P_KEY: u16 = 0xffff;
const INDEFINITE_LEASE: u32 = u32::MAX;

/// # Subnet administration
impl Client {
    /// Returns the NodeRecord of the port that has this GUID.
    ///
    /// # Errors
    ///
    /// Fails with [`NoRecord`](crate::ErrorKind::NoRecord) if no port has the GUID, and as [any
    /// request](Client#errors) can.
    ///
    /// # Cancel safety
    ///
    /// This only reads, so cancelling has no effect.
    #[doc(alias = "ib_node_query_via")]
    pub async fn node_record(&self, port_guid: Guid) -> Result<NodeRecord> {
        self.get(NodeRecord::query().port_guid(port_guid)).await
    }

    /// Returns the one record that matches `query`.
    ///
    /// # Errors
    ///
    /// Fails with [`NoRecord`](crate::ErrorKind::NoRecord) if nothing matches, with
    /// [`TooManyRecords`](crate::ErrorKind::TooManyRecords) if several records do, and as [any
    /// request](Client#errors) can.
    ///
    /// # Cancel safety
    ///
    /// This only reads, so cancelling has no effect.
    #[doc(alias("SubnAdmGet", "sa_call"))]
    pub async fn get<R: Record>(&self, query: Query<R>) -> Result<R> {
        self.sa_request("get the", Method::GET, query, parse_one).await
    }

    /// Returns every record that matches `query`. There may be none.
    ///
    /// # Errors
    ///
    /// Fails as [any request](Client#errors) can. On ibsim, a table of 200 bytes or more is
    /// [`Truncated`](crate::ErrorKind::Truncated).
    ///
    /// # Cancel safety
    ///
    /// This only reads, so cancelling has no effect.
    #[doc(alias = "SubnAdmGetTable")]
    pub async fn get_table<R: Record>(&self, query: Query<R>) -> Result<Vec<R>> {
        self.sa_request("get every", Method::GET_TABLE, query, Query::parse_table).await
    }

    /// Joins a multicast group, and returns the membership.
    ///
    /// Unless `group` sets them, `port_gid` is the local port's and `join_state` is full
    /// membership. To create the group as well, set `q_key`, `p_key`, `service_level`, `flow_label`
    /// and `traffic_class`.
    ///
    /// # Errors
    ///
    /// Fails as [any request](Client#errors) can.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the port may have joined.
    pub async fn join(&self, mut group: Query<McMemberRecord>) -> Result<McMemberRecord> {
        if !group.has("port_gid") {
            group = group.port_gid(self.local_port().await?.gid());
        }
        if !group.has("join_state") {
            group = group.join_state(JoinState::FULL_MEMBER);
        }
        self.sa_request("join the", Method::SET, group, parse_one).await
    }

    /// Ends a membership that [`join`](Self::join) returned.
    ///
    /// # Errors
    ///
    /// Fails as [any request](Client#errors) can. If a reply was lost, the retry can report that
    /// the membership does not exist.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the membership may have ended.
    pub async fn leave(&self, membership: &McMemberRecord) -> Result<()> {
        let query = McMemberRecord::query()
            .group_gid(membership.group_gid())
            .port_gid(membership.port_gid())
            .join_state(membership.join_state());
        self.sa_request("leave the", Method::DELETE, query, |_| Ok(())).await
    }

    /// Registers a service, or replaces the one with the same id, GID and P_Key. Others can then
    /// find it with [`get`](Self::get).
    ///
    /// Unless `service` sets them, `gid` is the local port's, `p_key` is 0xffff, and the lease
    /// never expires.
    ///
    /// # Errors
    ///
    /// Fails as [any request](Client#errors) can.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the service may have been registered.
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
        self.sa_request("register the", Method::SET, service, parse_one).await
    }

    /// Deletes the service that has this record's id, GID and P_Key.
    ///
    /// # Errors
    ///
    /// Fails as [any request](Client#errors) can. If a reply was lost, the retry can report that
    /// the service does not exist.
    ///
    /// # Cancel safety
    ///
    /// If cancelled, the service may have been deleted.
    pub async fn delete_service(&self, service: &ServiceRecord) -> Result<()> {
        let query = ServiceRecord::query()
            .service_id(service.service_id())
            .gid(service.gid())
            .p_key(service.p_key());
        self.sa_request("delete the", Method::DELETE, query, |_| Ok(())).await
    }

    /// Sends `query` to the subnet administrator and parses the reply. In an error's text, `verb`
    /// goes between "cannot" and the query.
    async fn sa_request<R: Record, T>(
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

fn parse_one<R: Record>(reply: &Message) -> Result<R> {
    R::parse(reply.data())
}
