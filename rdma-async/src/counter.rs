//! Counts a peer's writes by their immediate values, and collects the notices of its transfers.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use rdma_core::{Completion, Error, ErrorKind, NoticeFilter, Result};
use tokio::task::coop::cooperative;

use crate::log::contain_panic;

/// The most distinct immediate values that can have a count. Peers choose the values, so without a
/// bound they could use up our memory.
const MAX_VALUES: usize = 65_536;

/// Counts the WRITEs with immediate data that arrive on some
/// [connections](crate::Connection::count_writes), separately for each immediate value. Clones
/// refer to the same counter. It also collects the [notices](Self::notice) of transfers.
///
/// It holds counts for up to 65,536 values at once. It also keeps that many notices
/// that have not been taken. A connection that would add one more of either fails.
///
/// # Examples
///
/// ```
/// use rdma_async::{Access, Connection, Listener, Page, Transfer, WriteCounter};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> rdma_async::Result<()> {
/// # let listener = Listener::bind("127.0.0.1:0").await?;
/// # let writer = Connection::connect(listener.local_addr()).await?;
/// # let mut target = listener.accept().await?;
/// let counter = WriteCounter::new();
/// target.count_writes(&counter)?;
/// let cache = target.domain().expose(vec![0; 8], Access::WRITE)?;
///
/// let memory = writer.domain().register(b"abcd".to_vec())?;
/// let pages = [Page::new(0, 6, 2), Page::new(2, 0, 2)];
/// let transfer = Transfer::write(&memory, cache.remote()).pages(pages);
/// transfer.with_immediate_per_page(7).over([&writer]).await?;
///
/// counter.wait(7, 2).await?;
/// assert_eq!(cache.revoke()?, b"cd\0\0\0\0ab");
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Default)]
pub struct WriteCounter(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    notice_arrived: tokio::sync::Notify,
}

#[derive(Default)]
struct State {
    /// The count of each immediate value. A value whose count is zero has no entry.
    landed: HashMap<u32, u64>,
    /// The count that each waiter needs, keyed by its immediate value and then its id.
    waiting: BTreeMap<(u32, u64), (u64, Waker)>,
    next_waiter_id: u64,
    notices: VecDeque<Vec<u8>>,
    notice_filter: NoticeFilter,
    connections: usize,
    last_error: Option<Error>,
}

impl WriteCounter {
    /// A counter with no connection yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Waits until `count` writes with the immediate `value` have arrived, before or after this
    /// call. It then subtracts them from the count, so that the value can be used again.
    ///
    /// # Errors
    ///
    /// Fails once all of the counter's connections have ended, with the cause of the last one. So
    /// if the death of one peer should end the wait, give that peer a counter of its own.
    ///
    /// # Cancel safety
    ///
    /// Cancelling leaves the count unchanged.
    pub async fn wait(&self, value: u32, count: u64) -> Result<()> {
        let waiter = Waiter::new(self, value);
        cooperative(poll_fn(|cx| {
            let mut state = self.state();
            let landed = state.landed.get(&value).copied().unwrap_or(0);
            match (landed.checked_sub(count), &state.last_error) {
                (Some(0), _) => _ = state.landed.remove(&value),
                (Some(rest), _) => _ = state.landed.insert(value, rest),
                (None, Some(cause)) if state.connections == 0 => {
                    let message = format!(
                        "only {landed} of {count} writes with immediate value {value} landed: \
                         {cause}"
                    );
                    return Poll::Ready(Err(Error::new(cause.kind(), message)));
                }
                (None, _) => {
                    let _stale = state.waiting.insert(waiter.key, (count, cx.waker().clone()));
                    drop(state);
                    return Poll::Pending;
                }
            }
            Poll::Ready(Ok(()))
        }))
        .await
    }

    /// Waits for the next [notice](crate::Transfer::with_notice), and returns its payload. All of
    /// that transfer's data is in place, and no other call gets the same notice, even if the peer
    /// resumes the transfer on another connection of this counter.
    ///
    /// # Errors
    ///
    /// Fails once no notice is left and all of the counter's connections have ended, with the cause
    /// of the last one. The counter goes on when it is given another connection.
    ///
    /// # Cancel safety
    ///
    /// Cancelling loses no notice.
    pub async fn notice(&self) -> Result<Vec<u8>> {
        loop {
            let mut arrived = std::pin::pin!(self.0.notice_arrived.notified());
            arrived.as_mut().enable();
            {
                let mut state = self.state();
                match (state.notices.pop_front(), &state.last_error) {
                    (Some(payload), _) => return Ok(payload),
                    (None, Some(cause)) if state.connections == 0 => return Err(cause.clone()),
                    (None, _) => {}
                }
            }
            arrived.await;
        }
    }

    pub(crate) fn add_notice(&self, received: &Completion) -> Result<()> {
        let mut state = self.state();
        if state.notices.len() == MAX_VALUES {
            let message =
                format!("the peer has sent more than {MAX_VALUES} notices that nobody has taken");
            return Err(Error::new(ErrorKind::ResourcesExhausted, message));
        }
        if let Some(payload) = state.notice_filter.accept(received)? {
            state.notices.push_back(payload.to_vec());
            drop(state);
            contain_panic(|| self.0.notice_arrived.notify_one());
        }
        Ok(())
    }

    /// Returns the count of `value`, and resets it to zero. Use it to clear what an abandoned
    /// transfer left behind.
    pub fn take(&self, value: u32) -> u64 {
        self.state().landed.remove(&value).unwrap_or(0)
    }

    pub(crate) fn attach(&self) {
        self.state().connections += 1;
    }

    pub(crate) fn detach(&self, cause: Error) {
        let mut state = self.state();
        state.connections -= 1;
        state.last_error = Some(cause);
        if state.connections == 0 {
            let waiting = std::mem::take(&mut state.waiting);
            drop(state);
            waiting.into_values().for_each(|(_, waker)| contain_panic(|| waker.wake()));
            contain_panic(|| self.0.notice_arrived.notify_waiters());
        }
    }

    pub(crate) fn count(&self, value: u32) -> Result<()> {
        let mut state = self.state();
        if state.landed.len() == MAX_VALUES && !state.landed.contains_key(&value) {
            let message = format!(
                "the peer's writes carry more than {MAX_VALUES} immediate values that nobody has \
                 awaited or taken"
            );
            return Err(Error::new(ErrorKind::ResourcesExhausted, message));
        }
        let landed = *state.landed.entry(value).and_modify(|landed| *landed += 1).or_insert(1);
        let due = state.waiting.extract_if((value, 0)..=(value, u64::MAX), |_, w| w.0 <= landed);
        let due: Vec<_> = due.collect();
        drop(state);
        due.into_iter().for_each(|(_, (_, waker))| contain_panic(|| waker.wake()));
        Ok(())
    }

    /// Callers must release the lock before they wake or drop a waker, since either can run any
    /// code.
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Waiter<'a> {
    counter: &'a WriteCounter,
    key: (u32, u64),
}

impl<'a> Waiter<'a> {
    fn new(counter: &'a WriteCounter, value: u32) -> Self {
        let mut state = counter.state();
        state.next_waiter_id += 1;
        Self { counter, key: (value, state.next_waiter_id) }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let _waker = self.counter.state().waiting.remove(&self.key);
    }
}

impl fmt::Debug for WriteCounter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state();
        let (values, connections) = (state.landed.len(), state.connections);
        drop(state);
        f.debug_struct("WriteCounter")
            .field("values", &values)
            .field("connections", &connections)
            .finish()
    }
}
