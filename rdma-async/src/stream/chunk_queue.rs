//! A lock-free queue of chunks from one task to another. The producer can still append to the last
//! chunk until the consumer takes it, so small writes share a chunk while the consumer is behind.

use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

struct Queues<T> {
    /// Every chunk but the last. These no longer change.
    earlier: ArrayQueue<T>,
    /// The last chunk, with its position in the whole sequence.
    last: ArrayQueue<(u64, T)>,
}

/// Creates a queue. The producer must never have more than `capacity` chunks in it.
pub(super) fn chunk_queue<T>(capacity: usize) -> (Producer<T>, Consumer<T>) {
    let queues = Arc::new(Queues { earlier: ArrayQueue::new(capacity), last: ArrayQueue::new(1) });
    (
        Producer { queues: queues.clone(), count: 0 },
        Consumer { queues, count: 0, out_of_order: None },
    )
}

pub(super) struct Producer<T> {
    queues: Arc<Queues<T>>,
    count: u64,
}

impl<T> Producer<T> {
    /// Calls `add` on the last chunk, or returns `None` if the consumer has already taken that. The
    /// chunk is out of the queue during the call, so wake the consumer afterwards in case it
    /// looked.
    pub fn append_to_last<U>(&mut self, add: impl FnOnce(&mut T) -> U) -> Option<U> {
        let mut last = self.queues.last.pop()?;
        let added = add(&mut last.1);
        assert!(self.queues.last.push(last).is_ok(), "there is one producer");
        Some(added)
    }

    pub fn push(&mut self, chunk: T) {
        if let Some((_, previous)) = self.queues.last.pop() {
            assert!(self.queues.earlier.push(previous).is_ok(), "the window bounds the chunks");
        }
        assert!(self.queues.last.push((self.count, chunk)).is_ok(), "there is one producer");
        self.count += 1;
    }

    /// Drops every queued chunk, for use once the consumer has gone. Returns the
    /// [count](Self::count).
    pub fn clear(&mut self) -> u64 {
        while self.queues.earlier.pop().is_some() || self.queues.last.pop().is_some() {}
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
    /// A last chunk that was taken just after the producer had queued others before it. It is held
    /// here until those have been popped.
    out_of_order: Option<(u64, T)>,
}

impl<T> Consumer<T> {
    pub fn pop(&mut self) -> Option<T> {
        if self.out_of_order.is_none() && self.queues.earlier.is_empty() {
            self.out_of_order = self.queues.last.pop();
        }
        let due = self.out_of_order.take_if(|(position, _)| *position == self.count);
        let chunk = due.map(|(_, chunk)| chunk).or_else(|| self.queues.earlier.pop())?;
        self.count += 1;
        Some(chunk)
    }

    pub fn is_empty(&self) -> bool {
        self.out_of_order.is_none() && self.queues.earlier.is_empty() && self.queues.last.is_empty()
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
        let (mut producer, mut consumer) = chunk_queue::<Vec<u32>>(COUNT as usize);
        let producing = std::thread::spawn(move || {
            for number in 0..COUNT {
                if number % 3 == 0 || producer.append_to_last(|chunk| chunk.push(number)).is_none()
                {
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
