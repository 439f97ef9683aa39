//! Chunks on their way from one task to another, in order and without a lock. The producer can
//! take the newest back to add to it, so that small pieces share a chunk while the consumer lags.

use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

struct Queues<T> {
    closed: ArrayQueue<T>,
    /// The newest chunk, and how many came before it.
    open: ArrayQueue<(u64, T)>,
}

/// The producer must keep at most `capacity` chunks in it.
pub(super) fn conduit<T>(capacity: usize) -> (Producer<T>, Consumer<T>) {
    let queues = Arc::new(Queues { closed: ArrayQueue::new(capacity), open: ArrayQueue::new(1) });
    (Producer { queues: queues.clone(), count: 0 }, Consumer { queues, count: 0, early: None })
}

pub(super) struct Producer<T> {
    queues: Arc<Queues<T>>,
    count: u64,
}

impl<T> Producer<T> {
    /// Lends the newest chunk to `add`, unless the consumer has it. The consumer may have missed
    /// the chunk meanwhile, so wake it afterwards.
    pub fn amend<U>(&mut self, add: impl FnOnce(&mut T) -> U) -> Option<U> {
        let mut newest = self.queues.open.pop()?;
        let added = add(&mut newest.1);
        assert!(self.queues.open.push(newest).is_ok(), "there is one producer");
        Some(added)
    }

    pub fn push(&mut self, chunk: T) {
        if let Some((_, previous)) = self.queues.open.pop() {
            assert!(self.queues.closed.push(previous).is_ok(), "the window bounds the chunks");
        }
        assert!(self.queues.open.push((self.count, chunk)).is_ok(), "there is one producer");
        self.count += 1;
    }

    /// Drops the chunks that a consumer who has gone left. Returns the [count](Self::count).
    pub fn clear(&mut self) -> u64 {
        while self.queues.closed.pop().is_some() || self.queues.open.pop().is_some() {}
        self.count
    }

    /// How many chunks have ever been pushed.
    pub fn count(&self) -> u64 {
        self.count
    }
}

pub(super) struct Consumer<T> {
    queues: Arc<Queues<T>>,
    count: u64,
    /// An open chunk that was taken just after others were closed, and has to wait for them.
    early: Option<(u64, T)>,
}

impl<T> Consumer<T> {
    pub fn pop(&mut self) -> Option<T> {
        if self.early.is_none() && self.queues.closed.is_empty() {
            self.early = self.queues.open.pop();
        }
        let due = self.early.take_if(|(position, _)| *position == self.count);
        let chunk = due.map(|(_, chunk)| chunk).or_else(|| self.queues.closed.pop())?;
        self.count += 1;
        Some(chunk)
    }

    /// How many chunks have ever been popped.
    pub fn count(&self) -> u64 {
        self.count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_threads_keep_the_order() {
        const COUNT: u32 = 200_000;
        let (mut producer, mut consumer) = conduit::<Vec<u32>>(COUNT as usize);
        let producing = std::thread::spawn(move || {
            for number in 0..COUNT {
                if number % 3 == 0 || producer.amend(|chunk| chunk.push(number)).is_none() {
                    producer.push(vec![number]);
                }
            }
        });
        let mut numbers = Vec::new();
        while !producing.is_finished() {
            numbers.extend(consumer.pop().into_iter().flatten());
        }
        producing.join().unwrap();
        numbers.extend(std::iter::from_fn(|| consumer.pop()).flatten());
        assert!(numbers.into_iter().eq(0..COUNT));
    }
}
