//! Engines, joined by seeded faulty links under a fake clock.
//!
//! `RDMA_SEEDS=FIRST..END` runs other seeds than the quick set.

mod crowds;
mod goodput;
mod handshakes;
mod network;
mod paths;
mod transfers;

/// Runs `case` for each seed, and says which one failed.
fn for_each_seed(quick: u64, case: impl Fn(fastrand::Rng) + std::panic::RefUnwindSafe) {
    let seeds = std::env::var("RDMA_SEEDS").map_or(0..quick, |range| {
        let (first, end) = range.split_once("..").expect("RDMA_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    for seed in seeds {
        let outcome = std::panic::catch_unwind(|| case(fastrand::Rng::with_seed(seed)));
        assert!(outcome.is_ok(), "repeat this with RDMA_SEEDS={seed}..{}", seed + 1);
    }
}
