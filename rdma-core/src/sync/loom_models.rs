//! Loom explores the interleavings of these. A lost wake-up shows as a deadlock, and a buffer
//! touched by two threads as a race on its cell.

use std::future::poll_fn;
use std::task::Poll;

use loom::future::block_on;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use loom::{model, thread};

use super::*;

/// Three threads have too many interleavings, so this leaves out those with over three preemptions.
fn model_three_threads(test: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(test);
}

fn posted() -> (Arc<SlotTable<u8>>, Claim) {
    let table = Arc::new(SlotTable::new(1));
    let claim = table.claim(Vacancy(0), super::Kind::Message);
    (table, claim)
}

/// What a drainer does with one completion. Returns the value if it had to reclaim it.
fn deliver(table: &SlotTable<u8>, key: SlotKey) -> Option<u8> {
    let slot = table.in_flight(key).unwrap();
    slot.record([1, 2, 3, 4]);
    let handoff = slot.complete();
    handoff.waker.into_iter().for_each(std::task::Waker::wake);
    handoff.route.is_none().then(|| table.take(key.index).unwrap().0)
}

#[test]
fn a_completion_reaches_its_future() {
    model(|| {
        let (table, claim) = posted();
        let key = claim.key();
        let drainer = thread::spawn({
            let table = table.clone();
            move || deliver(&table, key)
        });
        let mut held = Some(claim);
        let outcome = block_on(poll_fn(|cx| {
            let claim = held.take().unwrap();
            table.register(&claim, cx.waker());
            table
                .release(claim)
                .map_err(|claim| held = Some(claim))
                .map_or(Poll::Pending, |(outcome, _)| Poll::Ready(outcome))
        }));
        assert_eq!(outcome, [1, 2, 3, 4]);
        assert_eq!(drainer.join().unwrap(), None);
    });
}

#[test]
fn an_abandoned_slot_is_reclaimed_exactly_once() {
    model(|| {
        let (table, claim) = posted();
        let key = claim.key();
        let drainer = thread::spawn({
            let table = table.clone();
            move || deliver(&table, key)
        });
        let by_future =
            (!table.abandon(table.deposit(claim, 7))).then(|| table.take(key.index).unwrap().0);
        assert_eq!(by_future.xor(drainer.join().unwrap()), Some(7));
    });
}

#[test]
fn a_watcher_sees_the_completion_or_is_reported_to_the_drainer() {
    model(|| {
        let (table, claim) = posted();
        let key = claim.key();
        let drainer = thread::spawn({
            let table = table.clone();
            move || table.in_flight(key).unwrap().complete().watched
        });
        assert_eq!(table.watch_a_send(), drainer.join().unwrap());
    });
}

#[test]
fn a_future_that_drains_its_own_completion_and_a_flush_do_not_miss_each_other() {
    model(|| {
        let (table, claim) = posted();
        let shared = Arc::new((DrainLock::new(()), AtomicUsize::new(0)));
        let flush = thread::spawn({
            let (table, shared) = (table.clone(), shared.clone());
            move || {
                shared.1.fetch_add(1, Ordering::Relaxed);
                shared.0.try_with(|()| ());
                table.watch_a_send()
            }
        });
        let has_concluded = shared.0.try_with(|()| table.conclude(claim)).is_some();
        let has_notified = shared.1.load(Ordering::Relaxed) > 0;
        assert!(!flush.join().unwrap() || has_notified || !has_concluded);
    });
}

#[test]
fn a_token_goes_with_its_credit_to_one_taker() {
    model(|| {
        let credits = Arc::new(Credits::new(0));
        let other = thread::spawn({
            let credits = credits.clone();
            move || {
                assert!(credits.try_give_with_token(1, u16::MAX));
                credits.take_token()
            }
        });
        let taken = credits.try_take_with_token(1);
        assert_eq!(taken.flatten().xor(other.join().unwrap()), Some(u16::MAX));
        assert_eq!(credits.available(), usize::from(taken.is_none()));
    });
}

#[test]
fn a_stranded_future_is_woken() {
    model(|| {
        let (table, claim) = posted();
        let stranded = Arc::new(AtomicBool::new(false));
        thread::spawn({
            let (table, stranded) = (table.clone(), stranded.clone());
            move || {
                stranded.store(true, Ordering::Release);
                table.rouse();
            }
        });
        block_on(poll_fn(|cx| {
            table.register(&claim, cx.waker());
            if stranded.load(Ordering::Acquire) { Poll::Ready(()) } else { Poll::Pending }
        }));
    });
}

#[test]
fn losing_the_drain_lock_leaves_nothing_undrained() {
    model_three_threads(|| {
        let shared = Arc::new((DrainLock::new(0), AtomicUsize::new(0)));
        let produce_and_drain = |shared: Arc<(DrainLock<usize>, AtomicUsize)>| {
            let (lock, produced) = &*shared;
            produced.fetch_add(1, Ordering::Relaxed);
            let drain = |drained: &mut usize| *drained = produced.load(Ordering::Relaxed);
            while let Some(((), true)) = lock.try_with(drain) {}
        };
        let others = [shared.clone(), shared.clone()]
            .map(|shared| thread::spawn(move || produce_and_drain(shared)));
        produce_and_drain(shared.clone());
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(shared.0.try_with(|drained| *drained), Some((3, false)));
    });
}

#[test]
fn an_idle_driver_is_woken_by_a_waiter() {
    model(|| {
        let demand = Arc::new(Demand::default());
        thread::spawn({
            let demand = demand.clone();
            move || demand.enter()
        });
        block_on(poll_fn(|cx| {
            loop {
                let seen = demand.begin_turn();
                if seen.has_waiters() {
                    return Poll::Ready(());
                }
                std::task::ready!(demand.poll_called(cx.waker(), seen, true));
            }
        }));
    });
}

#[test]
fn a_sleeping_driver_is_woken_by_a_kick() {
    model(|| {
        let shared = Arc::new((Demand::default(), AtomicBool::new(false)));
        thread::spawn({
            let shared = shared.clone();
            move || {
                shared.1.store(true, Ordering::Relaxed);
                shared.0.kick();
            }
        });
        block_on(poll_fn(|cx| {
            loop {
                let seen = shared.0.begin_turn();
                if shared.1.load(Ordering::Relaxed) {
                    return Poll::Ready(());
                }
                std::task::ready!(shared.0.poll_called(cx.waker(), seen, false));
            }
        }));
    });
}

#[test]
fn a_signal_wakes_the_seat_and_the_crowd() {
    model_three_threads(|| {
        let shared = Arc::new((Signal::default(), AtomicBool::new(false)));
        let watchers = [shared.clone(), shared.clone()].map(|shared| {
            thread::spawn(move || {
                let mut watcher = shared.0.watcher();
                block_on(poll_fn(|cx| {
                    watcher.register(cx.waker());
                    if shared.1.load(Ordering::Relaxed) { Poll::Ready(()) } else { Poll::Pending }
                }));
            })
        });
        shared.1.store(true, Ordering::Relaxed);
        shared.0.notify();
        watchers.into_iter().for_each(|watcher| watcher.join().unwrap());
    });
}

#[test]
fn a_credit_passes_through_every_waiter() {
    model_three_threads(|| {
        let credits = Arc::new(Credits::new(0));
        let waiters = [credits.clone(), credits.clone()].map(|credits| {
            thread::spawn(move || {
                let mut reservation = credits.reserve(1);
                block_on(poll_fn(|cx| reservation.poll(cx.waker())));
                credits.give(1);
            })
        });
        credits.give(1);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
        assert_eq!(credits.available(), 1);
    });
}
