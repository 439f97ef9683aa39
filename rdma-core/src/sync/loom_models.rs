//! Loom explores the interleavings of each primitive alone. A lost wake-up shows as a deadlock. Each
//! model passes data through its primitive, so an ordering that is too weak shows as a race on a
//! cell, or as a stale value. The completion path as a whole has its models in `queue`.

#![allow(unsafe_code)]

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Waker};

use loom::future::block_on;
use loom::thread::{self, JoinHandle};

use super::primitive::{AtomicU32, Ordering, UnsafeCell};
use super::*;

/// Three threads have too many interleavings, so this leaves out those with over two preemptions.
fn model_three_threads(test: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(test);
}

/// A primitive, with data that only it protects.
struct Guarded<P> {
    primitive: P,
    cell: UnsafeCell<u32>,
    flag: AtomicU32,
}

// SAFETY: loom runs one thread at a time, and reports any access to the cell that is not ordered.
unsafe impl<P> Sync for Guarded<P> {}

impl<P: Send + 'static> Guarded<P> {
    fn new(primitive: P) -> Arc<Self> {
        Arc::new(Self { primitive, cell: UnsafeCell::new(0), flag: AtomicU32::new(0) })
    }

    fn spawn(self: &Arc<Self>, body: impl FnOnce(&Self) + Send + 'static) -> JoinHandle<()> {
        let this = self.clone();
        thread::spawn(move || body(&this))
    }

    /// Adds one to the cell, and returns the sum.
    fn touch(&self) -> u32 {
        // SAFETY: as for `Sync` above.
        self.cell.with_mut(|cell| unsafe {
            *cell += 1;
            *cell
        })
    }

    fn raise_flag(&self) {
        self.flag.fetch_add(1, Ordering::Relaxed);
    }

    fn flags(&self) -> u32 {
        self.flag.load(Ordering::Relaxed)
    }
}

fn join_all<const N: usize>(threads: [JoinHandle<()>; N]) {
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn a_permit_carries_data_through_every_waiter() {
    model_three_threads(|| {
        let shared = Guarded::new(Semaphore::new(0));
        let visit = |shared: &Guarded<Semaphore>| {
            let mut acquire = shared.primitive.acquire(1);
            block_on(poll_fn(|cx| acquire.poll(cx.waker())));
            shared.touch();
            shared.primitive.release(1);
        };
        let waiters = [shared.spawn(visit), shared.spawn(visit)];
        shared.touch();
        shared.primitive.release(1);
        join_all(waiters);
        assert_eq!((shared.touch(), shared.primitive.available()), (4, 1));
    });
}

#[test]
fn a_permit_that_its_waiter_does_not_collect_carries_data_to_the_next() {
    model_three_threads(|| {
        let shared = Guarded::new(Semaphore::new(0));
        let leaver = shared.spawn(|shared| {
            if shared.primitive.acquire(1).poll(Waker::noop()).is_ready() {
                shared.primitive.release(1);
            }
        });
        let taker = shared.spawn(|shared| {
            let mut acquire = shared.primitive.acquire(1);
            block_on(poll_fn(|cx| acquire.poll(cx.waker())));
            assert_eq!(shared.touch(), 2);
        });
        shared.touch();
        shared.primitive.release(1);
        join_all([leaver, taker]);
    });
}

#[test]
fn a_token_carries_data_to_one_taker() {
    for with_permit in [true, false] {
        loom::model(move || {
            let shared = Guarded::new(Semaphore::new(0));
            let giver = shared.spawn(|shared| {
                shared.touch();
                assert!(shared.primitive.try_release_with_token(1, u16::MAX));
            });
            let taken = match with_permit {
                true => shared.primitive.try_acquire_with_token(1).flatten(),
                false => shared.primitive.take_token(),
            };
            taken.inspect(|_| assert_eq!(shared.touch(), 2));
            join_all([giver]);
            assert_eq!(taken.xor(shared.primitive.take_token()), Some(u16::MAX));
        });
    }
}

#[test]
fn losing_the_drain_lock_leaves_nothing_undrained() {
    model_three_threads(|| {
        let shared = Guarded::new(DrainLock::new(0));
        let produce_and_drain = |shared: &Guarded<DrainLock<u32>>| {
            shared.raise_flag();
            while let Some(((), true)) = shared.primitive.try_with(|seen| *seen = shared.flags()) {}
        };
        let others = [shared.spawn(produce_and_drain), shared.spawn(produce_and_drain)];
        produce_and_drain(&shared);
        join_all(others);
        assert_eq!(shared.primitive.try_with(|seen| *seen), Some((3, false)));
    });
}

/// Takes turns as a task until one sees the flag, with no wake-up but the state's own.
fn drive_until_flag(shared: &Guarded<DriverState>, wakes_for_waiter: bool) {
    block_on(poll_fn(|cx| {
        loop {
            let seen = shared.primitive.begin_task_turn();
            if shared.flags() > 0 {
                return Poll::Ready(());
            }
            assert!(!seen.has_waiters(), "a waiter's work is visible once it is counted");
            std::task::ready!(shared.primitive.poll_needed(cx.waker(), seen, wakes_for_waiter));
        }
    }));
}

#[test]
fn an_idle_task_is_woken_by_a_waiter() {
    loom::model(|| {
        let shared = Guarded::new(DriverState::default());
        shared.spawn(|shared| {
            shared.raise_flag();
            shared.primitive.add_waiter();
        });
        drive_until_flag(&shared, true);
    });
}

#[test]
fn a_sleeping_task_is_woken_by_a_kick() {
    loom::model(|| {
        let shared = Guarded::new(DriverState::default());
        shared.spawn(|shared| {
            shared.raise_flag();
            assert!(!shared.primitive.kick());
        });
        drive_until_flag(&shared, false);
    });
}

#[test]
fn an_event_loop_sees_what_it_is_told_of_or_is_woken() {
    for tell in [DriverState::kick, DriverState::announce_results] {
        loom::model(move || {
            let shared = Guarded::new(DriverState::default());
            let teller = thread::spawn({
                let shared = shared.clone();
                move || {
                    shared.touch();
                    tell(&shared.primitive)
                }
            });
            let blocks = shared.primitive.end_loop_turn(true);
            assert!(blocks || shared.touch() == 2);
            assert_eq!(teller.join().unwrap(), blocks);
        });
    }
}

#[test]
fn a_notification_wakes_the_first_waiter_and_the_others() {
    model_three_threads(|| {
        let shared = Guarded::new(Notify::default());
        let wait = |shared: &Guarded<Notify>| {
            let mut notified = shared.primitive.notified();
            block_on(poll_fn(|cx| {
                notified.register(cx.waker());
                if shared.flags() > 0 { Poll::Ready(()) } else { Poll::Pending }
            }));
        };
        let waiters = [shared.spawn(wait), shared.spawn(wait)];
        shared.raise_flag();
        shared.primitive.notify_all();
        join_all(waiters);
    });
}

#[test]
fn a_waiter_that_leaves_does_not_displace_the_waker_of_its_successor() {
    model_three_threads(|| {
        let shared = Guarded::new(Notify::default());
        let leaver = shared.spawn(|shared| shared.primitive.notified().register(Waker::noop()));
        let waiter = shared.spawn(|shared| {
            let mut notified = shared.primitive.notified();
            block_on(poll_fn(|cx| {
                notified.register(cx.waker());
                if shared.flags() > 0 { Poll::Ready(()) } else { Poll::Pending }
            }));
        });
        shared.raise_flag();
        shared.primitive.notify_all();
        join_all([leaver, waiter]);
    });
}

#[test]
fn a_free_list_gives_each_index_to_one_taker_even_if_it_comes_back_meanwhile() {
    loom::model(|| {
        let shared = Guarded::new((FreeList::new(), [0, 0].map(AtomicU32::new)));
        let pop = |(list, links): &(FreeList, [AtomicU32; 2])| list.pop(|it| &links[it as usize]);
        let (list, links) = &shared.primitive;
        assert!(list.push(1, &links[1]) && list.push(0, &links[0]));
        // Only the holder of index 0 touches the cell.
        let other = thread::spawn({
            let shared = shared.clone();
            move || {
                pop(&shared.primitive).inspect(|&index| _ = (index == 0).then(|| shared.touch()))
            }
        });
        let mut held = Vec::from_iter((0..2).filter_map(|_| pop(&shared.primitive)));
        if held.first() == Some(&0) {
            shared.touch();
            assert!(list.push(held.remove(0), &links[0]));
        }
        held.extend(other.join().unwrap());
        held.extend(list.close(|index| &links[index as usize]));
        held.sort();
        assert_eq!(held, [0, 1]);
    });
}

#[test]
fn a_queue_with_one_producer_carries_data_to_one_of_two_consumers() {
    model_three_threads(|| {
        let shared = Guarded::new(SpmcQueue::new(1));
        let consume = |shared: &Guarded<SpmcQueue>| {
            if shared.primitive.pop().inspect(|&index| assert_eq!(index, 7)).is_some() {
                assert_eq!(shared.touch(), 2);
            }
        };
        let consumers = [shared.spawn(consume), shared.spawn(consume)];
        shared.touch();
        shared.primitive.push(7);
        join_all(consumers);
        consume(&shared);
        assert_eq!(shared.touch(), 3);
    });
}
