//! The connection manager's handshake, for the end that connects and the end that accepts.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdma_core::cm::{self, Link, LinkEvent, Route};
use rdma_core::{BufferPool, BufferQuota, Device, Error, ErrorKind, ProtectionDomain, Result};
use tokio::net::{ToSocketAddrs, lookup_host};

use super::options::ConnectionOptions;
use super::outgoing::Outgoing;
use super::receiver::Source;
use crate::queue::QueuePair;
use crate::reactor::Registered;
use crate::shared_receives::Sharing;
use crate::time::timeout;

/// How many receive buffers are registered at first beyond the posted ones: one for the message
/// that the user is handling, and one to post in its place.
const SPARE_BUFFERS: usize = 2;

/// What a finished handshake leaves for a connection.
pub(super) type Established = (Prepared, Registered<Link>);

/// Looks up a name's addresses. The result is never empty.
pub(crate) async fn resolve(address: impl ToSocketAddrs + Debug) -> Result<Vec<SocketAddr>> {
    let name = format!("{address:?}");
    let found = match with_zone(&name) {
        Some(zoned) => lookup_host(zoned).await.map(Vec::from_iter),
        None => lookup_host(address).await.map(Vec::from_iter),
    };
    let (kind, problem) = match found {
        Ok(addresses) if !addresses.is_empty() => return Ok(addresses),
        Ok(_) => (ErrorKind::Unreachable, "it has no address".to_owned()),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {
            (ErrorKind::InvalidInput, format!("{error}; write HOST:PORT, or [IPV6]:PORT"))
        }
        Err(error) => (ErrorKind::Unreachable, format!("{error}; check the host's name")),
    };
    Err(Error::new(kind, format!("cannot resolve {name}: {problem}")))
}

/// Splits a quoted `[fe80::2%eth1]:7471` into its host and port. The standard library reads only a
/// numeric zone between brackets, but the C library knows interfaces' names.
fn with_zone(quoted: &str) -> Option<(&str, u16)> {
    let (host, port) = quoted.strip_prefix("\"[")?.strip_suffix('"')?.rsplit_once("]:")?;
    host.contains('%').then_some((host, port.parse().ok()?))
}

/// Tries each of the name's addresses in turn, giving each an equal share of the remaining time.
pub(super) async fn connect(
    address: impl ToSocketAddrs + Debug,
    options: &ConnectionOptions,
) -> Result<Established> {
    options.check(cm::MAX_CONNECT_DATA)?;
    let (start, limit) = (Instant::now(), options.connect_timeout);
    let name = format!("{address:?}");
    let mut peers = timeout(limit, resolve(address)).await.ok_or_else(|| {
        let message = format!("looking up {name} took more than the `connect_timeout`, {limit:?}");
        Error::new(ErrorKind::TimedOut, message)
    })??;
    // The first error gives the kind, so try the addresses of the local address's IP version
    // first.
    if let Some(local) = options.local_address {
        peers.sort_by_key(|peer| peer.is_ipv4() != local.is_ipv4());
    }
    let mut errors = Vec::new();
    for (tried, &peer) in peers.iter().enumerate() {
        let share = limit.saturating_sub(start.elapsed()) / (peers.len() - tried) as u32;
        match connect_to(peer, share, options).await {
            Err(error) if error.kind() != ErrorKind::Rejected => errors.push(error),
            answer => return answer,
        }
    }
    if errors.len() == 1 {
        return Err(errors.remove(0));
    }
    let each = Vec::from_iter(errors.iter().map(Error::to_string)).join(". And ");
    Err(Error::new(errors[0].kind(), format!("no address of {name} works: {each}")))
}

async fn connect_to(
    peer: SocketAddr,
    limit: Duration,
    options: &ConnectionOptions,
) -> Result<Established> {
    let route = match options.local_address {
        Some(local) => Route::between(local, peer, &options.choice()),
        None => Route::to(peer, &options.choice()),
    }?;
    let prepared = Prepared::new(route.device(), route.port(), options).await?;
    let link = Link::connect(&route, &prepared.pair, &options.private_data)?;
    prepared.establish(link, limit).await
}

pub(super) async fn accept(
    request: cm::ConnectRequest,
    options: &ConnectionOptions,
) -> Result<Established> {
    options.check(cm::MAX_ACCEPT_DATA)?;
    options.check_local_address(request.local_addr().ip())?;
    let prepared = Prepared::new(request.device(), request.port(), options).await?;
    let link = request.accept(&prepared.pair, &options.private_data)?;
    prepared.establish(link, options.connect_timeout).await
}

/// A queue pair that is ready for the handshake. Its receives are already posted, because the peer
/// may send as soon as it gets our reply.
pub(super) struct Prepared {
    pub pair: QueuePair,
    pub incoming: Source,
    pub outgoing: Outgoing,
}

impl Prepared {
    async fn new(device: &Device, port: u8, options: &ConnectionOptions) -> Result<Self> {
        let &ConnectionOptions { max_message_size: size, receive_depth: depth, .. } = options;
        let domain = options.domain.clone().map_or_else(|| ProtectionDomain::shared(device), Ok)?;
        let (settings, held) = (options.queue_pair().port(port), options.max_held_buffers);
        if let Some(shared) = &options.shared_receives {
            let sharing = Sharing {
                domain,
                queue: options.queue.clone(),
                wait: options.wait,
                max_message_size: size,
                buffer_limit: options.buffer_limit(),
            };
            let (pair, member) = shared.join(sharing, settings).await?;
            let (pool, quota) = (member.group.outgoing.clone(), BufferQuota::new(held as u32));
            let outgoing = Outgoing { pool, quota: Some(quota) };
            return Ok(Self { pair, incoming: Source::Shared(Arc::new(member)), outgoing });
        }
        let settings = settings.receive_depth(depth);
        let pair = match &options.queue {
            Some(queue) => QueuePair::with_queue(&domain, queue, &settings),
            None => QueuePair::on_shared_queue(&domain, options.wait, &settings),
        }?;
        let initial = depth + SPARE_BUFFERS.min(held);
        let incoming = BufferPool::growing(&domain, size, initial, options.buffer_limit())?;
        for _ in 0..depth {
            pair.post_recv(incoming.try_take()?)?;
        }
        let outgoing = Outgoing { pool: BufferPool::growing(&domain, size, 0, held)?, quota: None };
        Ok(Self { pair, incoming: Source::Own(incoming), outgoing })
    }

    async fn establish(self, link: Link, limit: Duration) -> Result<Established> {
        let (peer, link) = (link.peer_addr(), Registered::new(link)?);
        let event = timeout(limit, link.next(Link::next_event)).await.ok_or_else(|| {
            let message = format!(
                "{peer} did not answer within {limit:.1?}; check that it is up, that its server \
                 accepts and that no firewall drops UDP, or raise `connect_timeout`"
            );
            Error::new(ErrorKind::TimedOut, message)
        })??;
        if event != LinkEvent::Established {
            let message = format!("{peer} disconnected during the handshake");
            return Err(Error::new(ErrorKind::Disconnected, message));
        }
        Ok((self, link))
    }
}
