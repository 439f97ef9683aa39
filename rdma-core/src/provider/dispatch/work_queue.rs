//! Every type of queue that work is posted to, as the completion path holds it.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use super::{Either, each, either, forward};
use crate::address::{DatagramAddress, Endpoint};
use crate::description::{Counters, DataPath};
use crate::error::{Error, Result};
use crate::provider::api::{
    Backend, ChainedReceive, ConnectedPair as _, DatagramPair as _, FatalErrorHandler, FlushEvent,
    PostError, QueuePair as _, ReceiveQueue as _,
};
use crate::provider::soft::Soft;
use crate::provider::verbs::Verbs;
use crate::work::{Posted, RawAddressHandle, Request, WorkId};

pub(crate) type ConnectedPair = either!(ConnectedPair);
pub(crate) type DatagramPair = either!(DatagramPair);

/// The variant is the type of queue. The provider is chosen inside it.
pub(crate) enum WorkQueue {
    Connected(ConnectedPair),
    Datagrams(DatagramPair),
    RawPackets(either!(RawPacketPair)),
    SharedReceives(either!(SharedReceiveQueue)),
    Rss(either!(RssQueue)),
}

/// Evaluates `$body` for the provider's queue, whatever its type.
macro_rules! any_type {
    ($value:expr, $inner:ident => $body:expr) => {
        match $value {
            Self::Connected(queue) => each!(queue, $inner => $body),
            Self::Datagrams(queue) => each!(queue, $inner => $body),
            Self::RawPackets(queue) => each!(queue, $inner => $body),
            Self::SharedReceives(queue) => each!(queue, $inner => $body),
            Self::Rss(queue) => each!(queue, $inner => $body),
        }
    };
}

/// Defines accessors for callers that made the queue themselves, and so know its type.
macro_rules! accessors {
    ($($name:ident: $variant:ident -> $type:ty;)*) => {$(
        pub fn $name(&self) -> &$type {
            let Self::$variant(queue) = self else { unreachable!("the caller made this queue") };
            queue
        }
    )*};
}

impl WorkQueue {
    accessors! {
        connected: Connected -> ConnectedPair;
        datagrams: Datagrams -> DatagramPair;
        shared_receives: SharedReceives -> either!(SharedReceiveQueue);
        rss: Rss -> either!(RssQueue);
    }

    /// Zero for a queue that peers cannot address.
    pub fn number(&self) -> u32 {
        match self {
            Self::Connected(pair) => each!(pair, pair => pair.number()),
            Self::Datagrams(pair) => each!(pair, pair => pair.number()),
            Self::RawPackets(pair) => each!(pair, pair => pair.number()),
            Self::SharedReceives(_) | Self::Rss(_) => 0,
        }
    }

    /// # Safety
    ///
    /// As for [`api::QueuePair::post_send`](crate::provider::api::QueuePair::post_send).
    #[inline(always)]
    pub unsafe fn post_send(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self {
                Self::Connected(pair) => each!(pair, pair => pair.post_send(requests, id)),
                _ => self.post_unconnected(requests, id),
            }
        }
    }

    /// This is not inlined, so that the caller has only one copy of a provider's posting code.
    ///
    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send).
    #[inline(never)]
    unsafe fn post_unconnected(
        &self,
        requests: NonNull<[Request]>,
        id: WorkId,
    ) -> Result<Posted, PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self {
                Self::Datagrams(pair) => each!(pair, pair => pair.post_send(requests, id)),
                Self::RawPackets(pair) => each!(pair, pair => pair.post_send(requests, id)),
                _ => unreachable!("a queue that only receives has no room for a send"),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send).
    #[inline]
    pub unsafe fn post_receive(
        &self,
        request: NonNull<Request>,
        id: WorkId,
    ) -> Result<(), PostError> {
        // SAFETY: the caller's promise is passed on.
        unsafe { any_type!(self, queue => queue.post_receive(request, id)) }
    }

    /// # Safety
    ///
    /// As for [`post_send`](Self::post_send).
    pub unsafe fn post_receives(&self, chain: &[ChainedReceive]) -> Result<(), (usize, Error)> {
        // SAFETY: the caller's promise is passed on.
        unsafe { any_type!(self, queue => queue.post_receives(chain)) }
    }

    pub fn on_fatal_error(&self, handler: FatalErrorHandler) {
        any_type!(self, queue => queue.on_fatal_error(handler));
    }

    pub fn fail(&self) -> Result<()> {
        any_type!(self, queue => queue.fail())
    }

    pub fn flush_event(&self) -> Option<FlushEvent> {
        let Self::Connected(pair) = self else { return None };
        each!(pair, pair => pair.flush_event())
    }

    /// # Safety
    ///
    /// Nothing but dropping may follow.
    pub unsafe fn destroy(&mut self) -> Result<()> {
        // SAFETY: the caller's promise is passed on.
        unsafe { any_type!(self, queue => queue.destroy()) }
    }
}

impl ConnectedPair {
    forward! {
        fn endpoint(&self) -> Result<Endpoint>;
        fn connect(&self, local: &Endpoint, peer: &Endpoint) -> Result<()>;
        fn data_path(&self) -> Option<DataPath>;
        fn add_counters(&self, counters: &mut Counters);
        fn pause_shared_receives(&self, is_paused: bool) -> Result<()>;
    }
}

impl DatagramPair {
    forward! {
        fn udp_port(&self) -> Option<u16>;
        fn create_address_handle(&self, address: &DatagramAddress) -> Result<RawAddressHandle>;
    }
}
