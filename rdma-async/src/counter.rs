//! Counts a peer's writes by their immediate values.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use tokio::task::coop::cooperative;

use crate::log::contain_panic;
use crate::{Error, ErrorKind, Result};

/// Peers choose the values, so their number needs a bound.
const MAX_VALUES: usize = 65_536;

/// Counts the writes with immediate data that land through some
/// [connections](crate::Connection::count_writes), by value. Clones are the same counter.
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
///
/// It holds counts for up to 65,536 values at once. A connection that brings one more fails.
#[derive(Clone, Default)]
pub struct WriteCounter(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// No count is zero.
    landed: HashMap<u32, u64>,
    /// By value and ticket: the count that is awaited.
    waiting: BTreeMap<(u32, u64), (u64, Waker)>,
    next_ticket: u64,
    connections: usize,
    last_ending: Option<Error>,
}

impl WriteCounter {
    /// A counter with no connection yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Waits until `count` writes with `value` have landed, before or after this call, and takes
    /// them off the count, so that the value can be used again.
    ///
    /// Fails once all of the counter's connections have ended, with the cause of the last. So if
    /// one peer's death should end the wait, give that peer a counter of its own.
    ///
    /// Cancelling takes nothing.
    pub async fn wait(&self, value: u32, count: u64) -> Result<()> {
        let waiter = Waiter::new(self, value);
        cooperative(poll_fn(|cx| {
            let mut state = self.state();
            let landed = state.landed.get(&value).copied().unwrap_or(0);
            match (landed.checked_sub(count), &state.last_ending) {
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

    /// Takes the whole count of `value`, such as what a transfer that was given up left.
    pub fn take(&self, value: u32) -> u64 {
        self.state().landed.remove(&value).unwrap_or(0)
    }

    pub(crate) fn join(&self) {
        self.state().connections += 1;
    }

    pub(crate) fn leave(&self, cause: Error) {
        let mut state = self.state();
        state.connections -= 1;
        state.last_ending = Some(cause);
        if state.connections == 0 {
            let waiting = std::mem::take(&mut state.waiting);
            drop(state);
            waiting.into_values().for_each(|(_, waker)| contain_panic(|| waker.wake()));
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

    /// Wakers are woken and dropped outside the lock, since that can run anything.
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Waiter<'a> {
    counter: &'a WriteCounter,
    key: (u32, u64),
}

impl<'a> Waiter<'a> {
    fn new(counter: &'a WriteCounter, value: u32) -> Self {
        let mut state = counter.state();
        state.next_ticket += 1;
        Self { counter, key: (value, state.next_ticket) }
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
