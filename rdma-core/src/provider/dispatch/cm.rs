//! The connection manager's objects.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use super::work_queue::ConnectedPair;
use super::{Either, each, either, forward};
use crate::description::Provider;
use crate::error::Result;
use crate::provider::api::{
    Backend, CmEvent, CmId as _, ConnectRequest as _, Listener as _, RequestDetails,
};
use crate::provider::soft::Soft;
use crate::provider::verbs::Verbs;

pub(crate) type Listener = either!(Listener);
pub(crate) type ConnectRequest = either!(ConnectRequest);
pub(crate) type CmId = either!(CmId);

impl Listener {
    pub fn bind(provider: Provider, address: SocketAddr, backlog: usize) -> Result<Self> {
        match provider {
            Provider::Verbs => Verbs::listen(address, backlog).map(Self::Verbs),
            Provider::Soft => Soft::listen(address, backlog).map(Self::Soft),
        }
    }

    forward! {
        fn local_addr(&self) -> SocketAddr;
        fn descriptor(&self) -> BorrowedFd<'_>;
    }

    pub fn next_request(&self) -> Result<Option<(ConnectRequest, RequestDetails)>> {
        Ok(each!(self, this => this.next_request()?.map(|(it, details)| (wrap(it), details))))
    }
}

impl ConnectRequest {
    pub fn accept(self, pair: &ConnectedPair, private_data: &[u8]) -> Result<CmId> {
        each!(self.zip_owned(pair), (this, pair) => this.accept(pair, private_data).map(wrap))
    }

    pub fn reject(self, private_data: &[u8]) -> Result<()> {
        each!(self, this => this.reject(private_data))
    }
}

impl CmId {
    pub fn connect(
        local: SocketAddr,
        peer: SocketAddr,
        pair: &ConnectedPair,
        private_data: &[u8],
    ) -> Result<Self> {
        each!(pair, pair => P::connect(pair, local, peer, private_data).map(wrap))
    }

    forward! {
        fn local_addr(&self) -> SocketAddr;
        fn descriptor(&self) -> BorrowedFd<'_>;
        fn disconnect(&self);
    }

    pub fn next_event(&self, pair: &ConnectedPair) -> Result<Option<CmEvent>> {
        each!(self.zip(pair), (this, pair) => this.next_event(pair))
    }
}
