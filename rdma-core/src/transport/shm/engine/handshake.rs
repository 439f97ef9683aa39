//! Opens channels: one end sends `JOIN`, and the other answers with `ACCEPT` or `CLOSE`.

use super::Engine;
use crate::transport::local_settings::LocalSettings;
use crate::transport::shm::channel::{Channel, State};
use crate::transport::shm::ring::{RingMemory, Violation};
use crate::transport::shm::settings::PairSettings;
use crate::transport::tables::shrink_if_sparse;
use crate::wire::shm::{Header, kind};

/// A link has at most this many channels, and as many `JOIN`s that have not been answered.
const MAX_CHANNELS: usize = 1 << 17;

/// A step in connecting a channel, for the queue pair called `number`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Handshake {
    /// The caller must [accept](Engine::accept) or [refuse](Engine::refuse) in the end.
    Requested { channel: u32, number: u32, first_psn: u32, peer_number: u32 },
    /// The peer has answered this end's [`join`](Engine::join), or the link has ended first.
    Answered { channel: u32, number: u32, is_accepted: bool },
}

impl<M: RingMemory> Engine<M> {
    /// Asks for a channel to the peer's queue pair. Knowing its number and its first sequence number
    /// proves that this end has taken part in the handshake. Only the end that made the link asks.
    pub fn join(&mut self, settings: PairSettings, (key, immediate): (u32, u32)) -> Option<u32> {
        if self.is_halted || self.channels.len() >= MAX_CHANNELS {
            return None;
        }
        let ids = std::iter::successors(Some(self.next_id), |id| Some(id.wrapping_add(1)));
        let id = { ids }.find(|id| !self.channels.contains_key(id))?;
        self.next_id = id.wrapping_add(1);
        let (remaining, channel) = (settings.local.number, Channel::new(settings, State::Joining));
        self.control.push_back(Header {
            key,
            immediate,
            remaining,
            ..channel.greeting(kind::JOIN, id)
        });
        self.add(id, channel);
        Some(id)
    }

    /// Returns false if the peer has given the request up meanwhile.
    pub fn accept(&mut self, id: u32, settings: PairSettings, peer_first_psn: u32) -> bool {
        let Some(Some(flags)) = self.requests.remove(&id) else { return false };
        shrink_if_sparse(&mut self.requests);
        if self.channels.contains_key(&id) {
            return false;
        }
        let mut channel = Channel::new(settings, State::Open);
        channel.open(flags);
        self.control
            .push_back(Header { immediate: peer_first_psn, ..channel.greeting(kind::ACCEPT, id) });
        self.add(id, channel);
        true
    }

    pub fn refuse(&mut self, id: u32) {
        if let Some(Some(_)) = self.requests.remove(&id) {
            self.control.push_back(Header::new(kind::CLOSE, id));
        }
    }

    fn add(&mut self, id: u32, channel: Channel) {
        let LocalSettings { send_depth, receive_depth, .. } = channel.settings.local;
        self.output.completions.reserve(send_depth + receive_depth);
        self.channels.insert(id, channel);
        self.most_channels = self.most_channels.max(self.channels.len());
        self.ready.reserve(self.channels.len());
    }

    /// Takes a record that is for the link, or for a channel that is not open.
    #[cold]
    pub(super) fn on_control(&mut self, header: &Header) -> Result<(), Violation> {
        let id = header.channel;
        let joining = self.channels.get_mut(&id).filter(|it| it.state == State::Joining);
        match (header.kind, joining) {
            // Any other record that is waiting will do as a sign of life.
            (kind::PING, _) if self.control.is_empty() => {
                self.control.push_back(Header::new(kind::PONG, 0))
            }
            (kind::JOIN, _) => {
                let is_new = self.requests.insert(id, Some(header.flags)).is_none();
                if !is_new || self.channels.contains_key(&id) || self.requests.len() > MAX_CHANNELS
                {
                    return Err(Violation("it asks for a channel twice, or for too many"));
                }
                let &Header { key: number, immediate: first_psn, remaining: peer_number, .. } =
                    header;
                self.handshakes.push(Handshake::Requested {
                    channel: id,
                    number,
                    first_psn,
                    peer_number,
                });
            }
            (kind::ACCEPT | kind::CLOSE, Some(channel)) => {
                // An honest peer gives a wrong proof if a third process has misled it. So that ends
                // only this channel, and not the link.
                let has_agreed = header.kind == kind::ACCEPT;
                let is_accepted = has_agreed && header.immediate == channel.settings.first_psn;
                channel.state = State::PeerClosed;
                if is_accepted {
                    channel.open(header.flags);
                } else if has_agreed {
                    self.control.push_back(Header::new(kind::CLOSE, id));
                }
                let number = channel.settings.local.number;
                self.handshakes.push(Handshake::Answered { channel: id, number, is_accepted });
            }
            (kind::CLOSE, None) => _ = self.requests.get_mut(&id).map(Option::take),
            // The rest were on their way when their channel ended here.
            (kind::ACCEPT..=kind::PONG, _) => {}
            _ => return Err(Violation("a record is of no known kind")),
        }
        Ok(())
    }
}
