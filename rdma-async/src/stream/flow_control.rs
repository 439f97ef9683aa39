//! Credit-based flow control: which message may be sent next, and whether the peer's message was
//! allowed. It does no I/O.
//!
//! Only data messages cost a credit. So returning credits never has to wait for one, and two ends
//! that both write cannot deadlock.

use rdma_core::Result;

use super::frame::{Header, Kind, not_a_stream, protocol_error};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    New,
    Open,
    Ended,
}

pub(super) struct FlowControl {
    sending: Phase,
    receiving: Phase,
    /// How many more data messages this end may send.
    credits: u16,
    /// How many more the peer may send.
    peer_credits: u16,
    /// Credits that are due to the peer, and have not been sent yet.
    owed: u16,
    /// Once this many credits are owed, they are sent without waiting for data to carry them.
    threshold: u16,
    /// The credits that the peer has sent since its hello: one for each data message that it
    /// received.
    returned: u64,
}

impl FlowControl {
    pub fn new(window: u16) -> Self {
        let (sending, receiving, threshold) = (Phase::New, Phase::New, window.div_ceil(4));
        let (credits, peer_credits, returned) = (0, 0, 0);
        Self { sending, receiving, credits, peer_credits, owed: window, threshold, returned }
    }

    pub fn may_send_data(&self) -> bool {
        self.sending == Phase::Open && self.credits > 0
    }

    pub fn has_ended(&self) -> bool {
        self.sending == Phase::Ended
    }

    pub fn peer_has_ended(&self) -> bool {
        self.receiving == Phase::Ended
    }

    /// How many data messages the peer has returned credits for, and so has certainly received.
    pub fn returned(&self) -> u64 {
        self.returned
    }

    /// Records that `count` received data messages have released their buffers, which earns the
    /// peer as many credits.
    pub fn free(&mut self, count: u16) {
        self.owed += count;
    }

    /// The header of a data message, which [`may_send_data`](Self::may_send_data) has allowed.
    pub fn data(&mut self) -> Header {
        self.credits -= 1;
        self.header(Kind::Data)
    }

    /// The control message that is due, if any. `drained` means that all data has been sent, and no
    /// more will be written.
    pub fn control(&mut self, drained: bool) -> Option<Header> {
        let (kind, phase) = match self.sending {
            Phase::New => (Kind::Hello, Phase::Open),
            Phase::Open if drained => (Kind::End, Phase::Ended),
            phase if self.owed >= self.threshold && !self.peer_has_ended() => (Kind::Credit, phase),
            _ => return None,
        };
        self.sending = phase;
        Some(self.header(kind))
    }

    /// The message that returns every credit still owed, if any is, before this end disconnects.
    /// Nothing repeats a lost acknowledgement after the disconnect, so the peer needs these credits
    /// to learn that its data arrived.
    pub fn last_credits(&mut self) -> Option<Header> {
        (self.owed > 0).then(|| self.header(Kind::Credit))
    }

    fn header(&mut self, kind: Kind) -> Header {
        self.peer_credits += self.owed;
        Header { kind, credits: std::mem::take(&mut self.owed) }
    }

    /// Checks a message from the peer that has `len` bytes of payload, and takes its credits.
    pub fn receive(&mut self, Header { kind, credits }: Header, len: usize) -> Result<()> {
        match (kind, self.receiving) {
            (Kind::Hello, Phase::New) if credits == 0 => return Err(protocol_error("no window")),
            (Kind::Hello, Phase::New) => self.receiving = Phase::Open,
            (_, Phase::New) => return Err(not_a_stream()),
            (Kind::Hello, _) => return Err(protocol_error("a second hello")),
            (Kind::Data | Kind::End, Phase::Ended) => {
                return Err(protocol_error("more after its end"));
            }
            (Kind::Data, _) if len == 0 => return Err(protocol_error("an empty data message")),
            (Kind::Data, _) if self.peer_credits == 0 => {
                return Err(protocol_error("data that it had no credit for"));
            }
            (Kind::Data, _) => self.peer_credits -= 1,
            _ if len > 0 => return Err(protocol_error("data in a control message")),
            (Kind::End, _) => self.receiving = Phase::Ended,
            (Kind::Credit, _) => {}
        }
        let total = self.credits.checked_add(credits);
        self.credits = total.ok_or_else(|| protocol_error("more than 65,535 credits"))?;
        if kind != Kind::Hello {
            self.returned += u64::from(credits);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    struct End {
        flow: FlowControl,
        window: u16,
        unsent: u32,
        unread: u16,
        arriving: VecDeque<Header>,
    }

    impl End {
        /// Sends, receives or reads one message. Returns whether it could.
        fn step(&mut self, action: u8, peer: &mut Self) -> bool {
            match action {
                0 if self.unsent > 0 && self.flow.may_send_data() => {
                    self.unsent -= 1;
                    peer.arriving.push_back(self.flow.data());
                }
                0 => match self.flow.control(self.unsent == 0) {
                    Some(header) => peer.arriving.push_back(header),
                    None => return false,
                },
                1 if let Some(header) = self.arriving.pop_front() => {
                    let len = u16::from(header.kind == Kind::Data);
                    self.flow.receive(header, len.into()).unwrap();
                    self.unread += len;
                    assert!(self.unread <= self.window);
                }
                2 if self.unread > 0 => {
                    self.unread -= 1;
                    self.flow.free(1);
                }
                _ => return false,
            }
            true
        }
    }

    #[test]
    fn any_windows_and_any_schedule_deliver_everything_both_ways() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let [mut left, mut right] = [(); 2].map(|()| {
                let (window, unsent) = (random.u16(1..12), random.u32(..60));
                End {
                    flow: FlowControl::new(window),
                    window,
                    unsent,
                    unread: 0,
                    arriving: [].into(),
                }
            });
            let sent_by_left = left.unsent;
            let mut moves = [0, 1, 2, 3, 4, 5];
            loop {
                random.shuffle(&mut moves);
                let mut make = |choice: &u8| match choice {
                    0..3 => left.step(*choice, &mut right),
                    _ => right.step(choice - 3, &mut left),
                };
                if !moves.iter().any(&mut make) {
                    break;
                }
            }
            assert!(left.flow.peer_has_ended() && right.flow.peer_has_ended(), "seed {seed}");
            if let Some(header) = right.flow.last_credits() {
                left.flow.receive(header, 0).unwrap();
            }
            assert_eq!(left.flow.returned(), u64::from(sent_by_left), "seed {seed}");
        }
    }

    #[test]
    fn no_sequence_of_headers_overfills_the_window() {
        for seed in 0..2000 {
            let (mut random, mut flow) = (fastrand::Rng::with_seed(seed), FlowControl::new(3));
            flow.control(false);
            let mut held = 0;
            for _ in 0..40 {
                let Ok(header) = Header::decode(Some(random.u32(..0x0500_0000))) else { continue };
                let header = Header { credits: header.credits >> random.u8(..16), ..header };
                let taken = flow.receive(header, random.usize(..2)).is_ok();
                held += u32::from(taken && header.kind == Kind::Data);
            }
            assert!(held <= 3, "seed {seed}");
        }
    }
}
