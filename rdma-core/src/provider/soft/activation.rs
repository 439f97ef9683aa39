//! Gives an embedded queue pair its link when it connects: shared memory if both ends can, or UDP.
//!
//! If both have offered shared memory, the first to connect asks the other for a channel, and keeps
//! what is posted until the answer. Every obstacle at either end reaches the asker as a refusal or a
//! hang-up, so the two never end up on different links.

use std::fmt::Display;
use std::sync::{Arc, MutexGuard, Weak};
use std::time::Instant;

use super::queue_pair::{ActiveLink, Inactive, Kept, QueuePair};
use super::shm::{Channel, JoinRequest, Member, Rendezvous};
use super::udp::UdpPort;
use crate::address::Mtu;
use crate::buffer::Span;
use crate::error::{Error, ErrorKind, Result};
use crate::log;
use crate::options::{QueuePairOptions, SharedMemory};
use crate::sync::lock;
use crate::transport::{Engine, Flow, LocalSettings, PairSettings, Retries, SendRequest, shm};
use crate::wire::extensions::{Extensions, Features};
use crate::wire::roce::Destination;
use crate::wire::shm::RendezvousId;
use crate::work::{Reason, Status};

/// What the two ends have agreed on, by hand or through the connection manager.
pub(super) struct Agreement {
    pub flow: Flow,
    pub remote_number: u32,
    /// The first sequence number in the peer's offer. Which end sends with it depends on `is_managed`.
    pub remote_first_psn: u32,
    pub is_managed: bool,
    pub mtu: Mtu,
    /// How many READs the peer serves at once.
    pub peer_read_depth: u8,
    pub peer: Extensions,
    pub peer_rendezvous: Option<RendezvousId>,
}

/// A request for a channel that has no answer yet, and what is needed to use UDP instead.
pub(super) struct Joining {
    pub channel: Channel,
    port: Arc<UdpPort>,
    agreement: Agreement,
}

impl QueuePair {
    /// Where the peer can ask for shared memory, unless something prevents that.
    pub(super) fn offer(self: &Arc<Self>) -> Option<RendezvousId> {
        let open = || {
            let rendezvous = match self.obstacle() {
                Some(why) => Err(why.to_owned()),
                None => self.queue.rendezvous().map_err(|error| error.to_string()),
            };
            let rendezvous = rendezvous.inspect_err(|why| self.explain_udp(why)).ok()?;
            let member: Weak<Self> = Arc::downgrade(self);
            rendezvous.add_member(self.number, member, self.admits_other_users());
            Some(rendezvous)
        };
        self.offered.get_or_init(open).as_ref().map(|rendezvous| rendezvous.id)
    }

    /// The two options here are about packets, so only UDP can obey them.
    fn obstacle(&self) -> Option<&'static str> {
        if self.shared_memory == SharedMemory::Off {
            Some("shared memory is turned off")
        } else if self.options.traffic_class.is_some() {
            Some("`traffic_class` is set")
        } else if self.options.rnr_retries() != QueuePairOptions::RNR_RETRIES {
            Some("`rnr_retry_count` is limited")
        } else {
            None
        }
    }

    fn admits_other_users(&self) -> bool {
        self.shared_memory == SharedMemory::AnyUser
    }

    pub(super) fn explain_udp(&self, why: impl Display) {
        log::debug!(number = self.number, %why, "the connection stays on UDP");
    }

    pub(super) fn rendezvous(&self) -> Option<&Arc<Rendezvous>> {
        self.offered.get()?.as_ref()
    }

    /// Makes the queue pair ready to send and receive. `port` is used if shared memory is not.
    pub(super) fn activate(&self, port: &Arc<UdpPort>, agreement: Agreement) -> Result<()> {
        let standby = self.rendezvous().map(|rendezvous| rendezvous.catch_up());
        let mut inactive = lock(&self.inactive);
        if inactive.has_failed || inactive.joining.is_some() || self.link.get().is_some() {
            let message = "the queue pair cannot connect any more";
            return Err(Error::new(ErrorKind::QueuePairFailed, message));
        }
        let request = inactive.request.take();
        let peer = (agreement.remote_number, agreement.remote_first_psn);
        match (standby, agreement.peer_rendezvous) {
            (None, _) => {}
            (_, None) => {
                self.explain_udp("the peer is on another host, or does not offer shared memory")
            }
            _ if peer == (self.number, self.first_psn) => self.explain_udp("it is its own peer"),
            (Some(mut standby), Some(id)) => {
                if let Some(channel) = request.and_then(|request| self.accept(request, &agreement))
                {
                    return self.use_channel(inactive, channel);
                }
                match standby.join(
                    (id, self.admits_other_users()),
                    self.channel_settings(&agreement),
                    peer,
                ) {
                    Ok(channel) => {
                        inactive.joining = Some(Joining { channel, port: port.clone(), agreement });
                        return Ok(());
                    }
                    Err(error) => self.explain_udp(error),
                }
            }
        }
        let may_steer = agreement.peer.features.contains(Features::STEERING);
        self.use_udp(&mut inactive, port, &agreement, may_steer)
    }

    /// Takes in an answer that the peer has given, so that the link is known from here on.
    pub(super) fn catch_up(&self) {
        if self.link.get().is_none() {
            self.rendezvous().inspect(|rendezvous| drop(rendezvous.catch_up()));
        }
    }

    fn accept(&self, request: JoinRequest, agreement: &Agreement) -> Option<Channel> {
        let is_peer = request.peer_number == agreement.remote_number;
        is_peer
            .then(|| request.accept(self.channel_settings(agreement), agreement.remote_first_psn))?
    }

    fn channel_settings(&self, agreement: &Agreement) -> shm::PairSettings {
        shm::PairSettings {
            local: self.local_settings(),
            first_psn: self.first_psn,
            read_depth: agreement
                .peer_read_depth
                .min(self.read_depth())
                .min(QueuePairOptions::MAX_READS),
            is_managed: agreement.is_managed,
        }
    }

    fn local_settings(&self) -> LocalSettings {
        LocalSettings {
            number: self.number,
            peer_timeout: self.options.total_timeout(),
            send_depth: self.options.send_depth,
            receive_depth: self.options.receive_depth,
            max_segments: self.options.max_segments,
            keys: self.keys.clone(),
            stats: self.stats.clone(),
            shared_receives: self.shared_receives.clone(),
        }
    }

    fn use_channel(&self, mut inactive: MutexGuard<'_, Inactive>, channel: Channel) -> Result<()> {
        let attached = self.rendezvous().map_or(Ok(()), |rendezvous| self.queue.attach(rendezvous));
        if let Err(error) = attached {
            channel.close();
            self.fail_inactive(inactive, Status::LOCAL_OPERATION_ERROR);
            return Err(error);
        }
        let (receives, sends) = inactive.take_posted();
        channel.post_receives(receives.into_iter());
        channel.post_send(each_kept(sends));
        let _ = self.link.set(ActiveLink::SharedMemory(channel));
        drop(inactive);
        log::debug!(number = self.number, "the connection uses shared memory");
        Ok(())
    }

    fn use_udp(
        &self,
        inactive: &mut Inactive,
        port: &Arc<UdpPort>,
        agreement: &Agreement,
        may_steer: bool,
    ) -> Result<()> {
        let (link, options) = (self.queue.attach_port(port, may_steer)?, &self.options);
        // An endpoint names the sequence number that it sends first, but an offer, as Linux reads
        // it, names the one that it receives first.
        let (send_psn, receive_psn) = match agreement.is_managed {
            true => (agreement.remote_first_psn, self.first_psn),
            false => (self.first_psn, agreement.remote_first_psn),
        };
        let settings = PairSettings {
            local: self.local_settings(),
            flow: Flow { socket_index: agreement.peer.socket_index, ..agreement.flow },
            remote_number: agreement.remote_number,
            send_psn,
            receive_psn,
            mtu: agreement.mtu.bytes(),
            read_depth: agreement.peer_read_depth.min(self.read_depth()),
            retries: Retries {
                on_timeout: options.retry_count,
                on_rnr: Some(options.rnr_retries()).filter(|&n| n != QueuePairOptions::RNR_RETRIES),
                rnr_timer: options.rnr_timer_code(),
            },
            peer: agreement.peer,
        };
        let (receives, sends) = inactive.take_posted();
        link.post(|Engine { rc, output, .. }| {
            rc.add(settings);
            output.completions.reserve(options.room());
            rc.post_receives(self.number, receives, output);
        });
        link.add_route(Destination::Connected(self.number));
        if !sends.is_empty() {
            link.post(|engine| {
                engine.rc.post_send(self.number, each_kept(sends), &mut engine.output)
            });
        }
        let _ = self.link.set(ActiveLink::Udp(link));
        Ok(())
    }

    /// Keeps requests that are posted before the answer. They may wait as long as for a silent peer.
    #[cold]
    pub(super) fn keep_sends(
        &self,
        inactive: &mut Inactive,
        requests: impl Iterator<Item = (SendRequest, impl Iterator<Item = Span>)>,
    ) {
        if let Some(rendezvous) = self.rendezvous().filter(|_| inactive.sends.is_empty()) {
            rendezvous.set_deadline(self.number, Instant::now() + self.options.total_timeout());
        }
        inactive.sends.extend(requests.map(|(request, spans)| (request, spans.collect())));
    }
}

fn each_kept(
    sends: Kept<SendRequest>,
) -> impl Iterator<Item = (SendRequest, impl Iterator<Item = Span>)> {
    sends.into_iter().map(|(request, spans)| (request, spans.into_iter()))
}

impl Member for QueuePair {
    /// A request that is not kept is refused by being dropped.
    fn on_request(&self, request: JoinRequest) {
        let is_admitted = request.is_same_user() || self.admits_other_users();
        let mut inactive = lock(&self.inactive);
        if request.first_psn != self.first_psn
            || !is_admitted
            || inactive.has_failed
            || self.link.get().is_some()
        {
            return;
        }
        // If both ends have asked at once, the one with the higher numbers gives way.
        let gives_way = |Joining { agreement, .. }: &&Joining| {
            (self.number, self.first_psn) > (agreement.remote_number, agreement.remote_first_psn)
        };
        let Some(joining) = inactive.joining.as_ref().filter(gives_way) else {
            inactive.request = Some(request);
            return;
        };
        if let Some(channel) = self.accept(request, &joining.agreement) {
            inactive.joining.take().inspect(|own| own.channel.close());
            let _ = self.use_channel(inactive, channel);
        }
    }

    fn on_answer(&self, name: (u64, u32), is_accepted: bool) {
        let mut inactive = lock(&self.inactive);
        let joining = inactive.joining.take_if(|joining| joining.channel.is_named(name));
        let Some(Joining { channel, port, agreement }) = joining else { return };
        if is_accepted {
            let _ = self.use_channel(inactive, channel);
            return;
        }
        channel.close();
        // The handshake has gone on meanwhile, and has named no socket for the peer to steer to.
        let activated = self.use_udp(&mut inactive, &port, &agreement, false);
        match activated {
            Ok(()) => drop(inactive),
            Err(_) => self.fail_inactive(inactive, Status::LOCAL_OPERATION_ERROR),
        }
        self.explain_udp("the peer cannot use shared memory; its own debug events say why");
    }

    fn on_deadline(&self) {
        let inactive = lock(&self.inactive);
        if !inactive.sends.is_empty() {
            self.fail_inactive(inactive, Status::RETRY_EXCEEDED);
        }
    }

    fn on_lost(&self, reason: Reason) {
        let _ = self.loss.set(reason);
        self.cm_channel.get().inspect(|channel| channel.ready.signal());
    }
}
