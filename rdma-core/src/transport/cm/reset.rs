//! Answers to requests for queue pairs that do not exist, as after a restart.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::transport::packet::{Flow, Packet};
use crate::transport::send_batch::SendBatch;
use crate::wire::roce::{Header, Operation};

/// A reset is no longer than any request, so it amplifies nothing. Still, at most `BURST` are sent
/// at once, and one in each `INTERVAL` after that.
const BURST: u32 = 1024;
const INTERVAL: Duration = Duration::from_micros(100);

#[derive(Default)]
pub(super) struct Resets {
    outgoing: VecDeque<(Flow, Header)>,
    /// When the resets so far would all have gone at the steady rate.
    paid_until: Option<Instant>,
}

impl Resets {
    pub fn answer(&mut self, Packet { arrival, header, .. }: &Packet<'_>, now: Instant) {
        let paid_until = self.paid_until.map_or(now, |until| until.max(now));
        if paid_until - now < INTERVAL * BURST && self.outgoing.len() < BURST as usize {
            self.paid_until = Some(paid_until + INTERVAL);
            let reset = Header::new(header.destination, header.psn, Operation::Reset);
            self.outgoing.push_back((*arrival.flow, reset));
        }
    }

    #[inline]
    pub fn transmit(&mut self, batch: &mut SendBatch) {
        while let Some((flow, header)) = self.outgoing.pop_front_if(|_| !batch.is_full()) {
            batch.push(&flow, &header, 0, None);
            if self.outgoing.is_empty() {
                self.outgoing.shrink_to(4);
            }
        }
    }
}
