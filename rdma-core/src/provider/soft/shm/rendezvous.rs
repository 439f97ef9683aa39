//! One completion queue's use of shared memory: the name at which peers reach it, and its links.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::JoinHandle;
use std::time::Instant;

use arrayvec::ArrayVec;
use rustix::event::{PollFd, PollFlags, Timespec, epoll};

use super::link_output::{LinkOutput, Notice};
use super::mapping;
use super::standby::{Member, Polling, Standby};
use crate::event_fd::EventFd;
use crate::host;
use crate::provider::soft::link::{CompletionRing, Link, PollMode, Polled};
use crate::sync::lock;
use crate::transport::shrink_if_sparse;
use crate::wire::shm::RendezvousId;

/// Dropping this ends its thread, and closes its links.
pub(crate) struct Rendezvous {
    pub id: RendezvousId,
    link_output: Arc<LinkOutput>,
    polling: Arc<Polling>,
    standby: Arc<Mutex<Standby>>,
    is_closing: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Rendezvous {
    pub fn open(ring: &Arc<CompletionRing>, has_starved: &Arc<AtomicBool>) -> io::Result<Self> {
        mapping::check_overcommit()?;
        let id = RendezvousId::new(host::random()? as u32).unwrap_or(RendezvousId::MAX);
        let (ring, has_starved) = (ring.clone(), has_starved.clone());
        let link_output = Arc::new(LinkOutput {
            notices: Mutex::default(),
            event: EventFd::new()?,
            ring,
            has_starved,
        });
        let (links, was_polled, members, admits_other_users) = Default::default();
        let polling = Arc::new(Polling {
            links,
            wake_ups: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            was_polled,
            members,
            admits_other_users,
            is_listening: true.into(),
        });
        let events = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let standby = Standby::new(id, link_output.clone(), polling.clone(), events.clone())?;
        let (standby, is_closing) = (Arc::new(Mutex::new(standby)), Arc::<AtomicBool>::default());
        let shared = (standby.clone(), link_output.clone(), is_closing.clone());
        let thread = std::thread::Builder::new().name("rdma-shm".into());
        let thread = thread.spawn(move || run(&shared.0, &events, &shared.1.event, &shared.2))?;
        Ok(Self { id, link_output, polling, standby, is_closing, thread: Some(thread) })
    }

    /// Once this is false, new queue pairs need a new rendezvous.
    pub fn is_listening(&self) -> bool {
        self.polling.is_listening.load(Relaxed)
    }

    pub fn add_member(&self, number: u32, member: Weak<dyn Member>, admits_other_users: bool) {
        self.polling.admits_other_users.fetch_or(admits_other_users, Relaxed);
        lock(&self.polling.members).insert(number, member);
    }

    pub fn remove_member(&self, number: u32) {
        let mut members = lock(&self.polling.members);
        members.remove(&number);
        shrink_if_sparse(&mut members);
    }

    /// Has [`Member::on_deadline`] called at `deadline`.
    pub fn set_deadline(&self, number: u32, deadline: Instant) {
        lock(&self.link_output.notices).push(Notice::Deadline(deadline, number));
        self.link_output.event.signal();
    }

    /// Gives the members all that their peers have asked or answered so far. They hear of nothing
    /// more until the guard is dropped.
    pub fn catch_up(&self) -> MutexGuard<'_, Standby> {
        let mut standby = lock(&self.standby);
        standby.catch_up(Instant::now());
        standby
    }
}

fn run(standby: &Mutex<Standby>, events: &OwnedFd, notices: &EventFd, is_closing: &AtomicBool) {
    let mut next_turn: Option<Instant> = None;
    while !is_closing.load(Acquire) {
        // With no deadline the wait has no timeout, so idle links cost nothing.
        let timeout = next_turn.map(|turn| turn.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut sources =
            [events.as_fd(), notices.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = rustix::event::poll(&mut sources, timeout.as_ref());
        let [has_events, has_notices] = sources.map(|source| !source.revents().is_empty());
        if has_notices {
            notices.clear();
        }
        next_turn = lock(standby).turn(has_events, Instant::now());
    }
}

impl Link for Rendezvous {
    fn poll(&self, mode: PollMode) -> Polled {
        self.polling.was_polled.store(true, Relaxed);
        let links = lock(&self.polling.links);
        match links.iter().fold(false, |any, link| link.poll(mode) | any) {
            true => Polled::Everything,
            false => Polled::Nothing,
        }
    }

    /// The old events go first, or this could take one that answers the new request.
    fn arm(&self) {
        let links = lock(&self.polling.links);
        let mut space = [MaybeUninit::uninit(); 64];
        for _ in 0..links.len().div_ceil(space.len()) {
            let _ = epoll::wait(&self.polling.wake_ups, &mut space, Some(&Timespec::default()));
        }
        links.iter().for_each(|link| link.arm(false));
    }

    fn resume_starved(&self) {
        lock(&self.polling.links).iter().for_each(|link| link.resume_starved());
    }

    fn descriptors(&self) -> ArrayVec<BorrowedFd<'_>, 2> {
        ArrayVec::from_iter([self.polling.wake_ups.as_fd()])
    }

    /// A record has no time of arrival, so its completion gets the time at which it was placed.
    fn enable_timestamps(&self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Rendezvous {
    fn drop(&mut self) {
        self.is_closing.store(true, Release);
        self.link_output.event.signal();
        // The thread itself may be the last to hold a member, and through that this rendezvous.
        let other = self.thread.take().filter(|it| it.thread().id() != std::thread::current().id());
        other.map(JoinHandle::join);
    }
}
