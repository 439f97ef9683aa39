//! An embedded completion queue. Polling it polls the links of its queue pairs. Its channel is an
//! epoll descriptor over theirs, so a packet wakes a sleeper with no other thread involved.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use rustix::event::epoll;

use super::link::{CompletionRing, Link, PollMode, Polled};
use super::shm::Rendezvous;
use super::udp::{UdpLink, UdpPort};
use crate::error::{Error, Result};
use crate::event_fd::watch;
use crate::provider::api::{self, POLL_BATCH};
use crate::sync::lock;
use crate::work::{Fields, RawCompletion};

pub(crate) struct CompletionQueue {
    pub(super) ring: Arc<CompletionRing>,
    channel: OwnedFd,
    /// Counts the polls that found packets. A peer's one-sided operations are progress too, though
    /// they leave no completion.
    arrivals: AtomicU64,
    /// Each link, with the number of this queue's queue pairs that use it.
    links: Mutex<Vec<(Arc<dyn Link>, usize)>>,
    /// Whether the links' descriptors are in the channel. It changes only while `links` is locked.
    is_watching: AtomicBool,
    /// The queue has a link for each UDP port that it uses, or two if only some peers there can steer.
    udp_links: Mutex<Vec<Weak<UdpLink>>>,
    /// The queue's outgoing connections share one UDP port for each source address.
    outgoing_ports: Mutex<Vec<(SocketAddr, Weak<UdpPort>)>>,
    /// The queue pairs that have offered shared memory keep this alive.
    rendezvous: Mutex<Weak<Rendezvous>>,
    /// A connection in shared memory may be waiting for a shared receive.
    has_starved: Arc<AtomicBool>,
}

impl CompletionQueue {
    pub(super) fn new(capacity: usize, fields: Fields) -> Result<Arc<Self>> {
        let ring = Arc::new(CompletionRing::new(capacity, fields)?);
        let channel = epoll::create(epoll::CreateFlags::CLOEXEC)
            .and_then(|channel| watch(&channel, ring.as_fd()).map(|()| channel))
            .map_err(channel_error)?;
        let (arrivals, links, is_watching, udp_links, outgoing_ports) = Default::default();
        Ok(Arc::new(Self {
            ring,
            channel,
            arrivals,
            links,
            is_watching,
            udp_links,
            outgoing_ports,
            rendezvous: Mutex::default(),
            has_starved: Arc::default(),
        }))
    }

    fn poll_links(&self) {
        let may_sleep = self.is_watching.load(Ordering::Relaxed);
        let mode = if may_sleep { PollMode::BeforeSleep } else { PollMode::Busy };
        let poll_all = || lock(&self.links).iter().map(|(link, _)| link.poll(mode)).max();
        let polled = self.ring.while_polling(poll_all);
        if polled > Some(Polled::Nothing) {
            self.arrivals
                .store(self.arrivals.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
        }
        if polled == Some(Polled::Partly) {
            self.ring.signal_if_armed();
        }
    }

    fn set_watching(&self, watching: bool) -> rustix::io::Result<()> {
        if self.is_watching.load(Ordering::Relaxed) == watching {
            return Ok(());
        }
        let links = lock(&self.links);
        self.is_watching.store(watching, Ordering::Relaxed);
        links.iter().try_for_each(|(link, _)| self.watch_link(&**link, watching))
    }

    fn watch_link(&self, link: &dyn Link, watching: bool) -> rustix::io::Result<()> {
        link.descriptors().into_iter().try_for_each(|descriptor| match watching {
            true => watch(&self.channel, descriptor),
            false => epoll::delete(&self.channel, descriptor),
        })
    }

    /// The port for outgoing connections from `local`'s IP address, which is opened if need be.
    pub(super) fn outgoing_port(&self, mut local: SocketAddr) -> Result<Arc<UdpPort>> {
        local.set_port(0);
        let mut ports = lock(&self.outgoing_ports);
        ports.retain(|(_, port)| port.strong_count() > 0);
        let known = ports.iter().find(|(address, _)| *address == local);
        if let Some(port) = known.and_then(|(_, port)| port.upgrade()) {
            return Ok(port);
        }
        let port = UdpPort::at(local)
            .map_err(|error| Error::os(format_args!("open a UDP port on {}", local.ip()), error))?;
        ports.push((local, Arc::downgrade(&port)));
        Ok(port)
    }

    /// Later connections do not use `port`, which stays open for those that do.
    pub(super) fn retire_outgoing_port(&self, port: &Arc<UdpPort>) {
        lock(&self.outgoing_ports).retain(|(_, known)| known.as_ptr() != Arc::as_ptr(port));
    }

    /// [Attaches](Self::attach) this queue's link through `port`, which is made if need be.
    /// `may_steer` says whether the peer can name one of the port's sockets in its packets.
    pub(super) fn attach_port(&self, port: &Arc<UdpPort>, may_steer: bool) -> Result<Arc<UdpLink>> {
        let mut links = lock(&self.udp_links);
        links.retain(|link| link.strong_count() > 0);
        let known =
            links.iter().filter_map(Weak::upgrade).find(|link| link.serves(port, may_steer));
        let link = known.unwrap_or_else(|| {
            let link = Arc::new(UdpLink::new(port, &self.ring, may_steer));
            links.push(Arc::downgrade(&link));
            link
        });
        drop(links);
        self.attach(&link).map(|()| link)
    }

    /// This queue's rendezvous, which is opened if need be.
    pub(super) fn rendezvous(&self) -> io::Result<Arc<Rendezvous>> {
        let mut known = lock(&self.rendezvous);
        if let Some(rendezvous) = known.upgrade().filter(|rendezvous| rendezvous.is_listening()) {
            return Ok(rendezvous);
        }
        let rendezvous = Arc::new(Rendezvous::open(&self.ring, &self.has_starved)?);
        *known = Arc::downgrade(&rendezvous);
        Ok(rendezvous)
    }

    #[inline]
    pub(super) fn on_shared_receives_posted(&self) {
        if self.has_starved.load(Ordering::Relaxed)
            && self.has_starved.swap(false, Ordering::Acquire)
        {
            lock(&self.links).iter().for_each(|(link, _)| link.resume_starved());
        }
    }

    /// Polls `link` from now on, until it has been detached as often as it was attached.
    pub(super) fn attach(&self, link: &Arc<impl Link + 'static>) -> Result<()> {
        let mut links = lock(&self.links);
        if let Some((_, users)) = links.iter_mut().find(|(other, _)| is_same(other, link)) {
            *users += 1;
            return Ok(());
        }
        if self.ring.wants_times() {
            link.enable_timestamps()
                .map_err(|error| Error::os("ask for times of arrival", error))?;
        }
        if self.is_watching.load(Ordering::Relaxed) {
            self.watch_link(&**link, true).map_err(channel_error)?;
        }
        links.push((link.clone(), 1));
        Ok(())
    }

    pub(super) fn detach(&self, link: &Arc<impl Link>) {
        lock(&self.links).retain_mut(|(other, users)| {
            *users -= usize::from(is_same(other, link));
            if *users == 0 && self.is_watching.load(Ordering::Relaxed) {
                let _ = self.watch_link(&**link, false);
            }
            *users > 0
        });
    }
}

impl api::CompletionQueue for CompletionQueue {
    #[inline(never)]
    fn poll(&self, each: impl FnMut(RawCompletion)) -> Result<usize> {
        if self.ring.len() < POLL_BATCH {
            self.poll_links();
        }
        // A pop that finds nothing costs a fence, so the length is read first.
        let count = self.ring.len().min(POLL_BATCH);
        Ok(std::iter::from_fn(|| self.ring.pop()).take(count).map(each).count())
    }

    fn arrivals(&self) -> u64 {
        self.arrivals.load(Ordering::Relaxed)
    }

    fn fields(&self) -> Fields {
        self.ring.fields
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn arm(&self) -> Result<()> {
        self.ring.arm();
        lock(&self.links).iter().for_each(|(link, _)| link.arm());
        self.set_watching(true).map_err(channel_error)
    }

    /// This also stops watching the links. Otherwise every packet would wake a
    /// runtime's idle thread for nothing.
    fn disarm(&self) {
        self.ring.disarm();
        let _ = self.set_watching(false);
    }

    fn wake(&self) {
        self.ring.signal();
    }
}

fn is_same(attached: &Arc<dyn Link>, link: &Arc<impl Link>) -> bool {
    std::ptr::addr_eq(Arc::as_ptr(attached), Arc::as_ptr(link))
}

fn channel_error(error: impl Into<io::Error>) -> Error {
    Error::os("set up a completion channel", error)
}
