//! What encapsulating a 1,500-byte TCP frame costs, beside copying it twice. It must not allocate.
//!
//! The cases take turns, so that a change in the machine's speed affects all alike. Both work in
//! the first-level cache, which favours the copies.

use std::hint::black_box;
use std::time::Instant;

use rdma_benches::table::{Sample, Unit, heading, print_rows};
use rdma_core::vnic::{ExtendedLid, MacEntry, MacTable, PortConfig, Switchboard};
use rdma_core::wire::vnic::HEADER_LEN;
use rdma_core::{Mac, Result};
use rdma_tests::allocator::{Counting, allocations};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const FRAME_LEN: usize = 1500;
const ROUNDS: usize = 101;
const CALLS: u32 = 50_000;

#[repr(align(64))]
struct Aligned([u8; 1536]);

fn station(index: usize) -> Mac {
    Mac::new([0, 0x11, 0x22, 0x33, (index >> 8) as u8, index as u8])
}

fn packet(to: Mac) -> Aligned {
    let mut bytes = [0x55; 1536];
    bytes[HEADER_LEN..][..6].copy_from_slice(&to.octets());
    bytes[HEADER_LEN + 12..][..12].copy_from_slice(&[8, 0, 0x45, 0, 5, 0xce, 0, 0, 0x40, 0, 64, 6]);
    Aligned(bytes)
}

/// Nanoseconds for one call.
fn time(mut call: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..CALLS).for_each(|_| call());
    start.elapsed().as_nanos() as f64 / f64::from(CALLS)
}

fn main() -> Result<()> {
    let lid = ExtendedLid::new(1)?;
    let rows: Vec<_> = (0..MacTable::ROWS).map(|row| MacEntry::new(station(row), lid)).collect();
    let mut table = MacTable::new();
    table.set(0, &rows)?;
    let config = PortConfig::new(lid, 1).with_mac_table(table).with_default_mask(0x26);
    let switchboard = Switchboard::new([config.clone()], 4096)?;
    let (mut known, mut unknown) = (packet(station(7)), packet(station(9999)));
    let (source, mut target) = (packet(station(7)), packet(station(7)));

    let encapsulate = |packet: &mut Aligned| {
        let metadata =
            black_box(&config).encapsulate(black_box(&mut packet.0), black_box(FRAME_LEN));
        assert!(black_box(metadata).flags().is_empty());
    };
    let mut copy = || {
        let len = black_box(FRAME_LEN);
        black_box(&mut target.0)[..len].copy_from_slice(&black_box(&source.0)[..len]);
    };
    let mut rounds = Vec::with_capacity(ROUNDS);
    let (count, before) = (rdma_benches::rounds(ROUNDS), allocations());
    for _ in 0..count {
        rounds.push([
            time(|| (0..2).for_each(|_| copy())),
            time(|| encapsulate(&mut known)),
            time(|| encapsulate(&mut unknown)),
            time(|| {
                let (port, len) = (&switchboard.ports()[0], black_box(FRAME_LEN));
                black_box(port.encapsulate(black_box(&mut known.0), len, |_| true)).unwrap();
            }),
        ]);
    }
    assert_eq!(allocations(), before, "encapsulating allocates");

    let samples = |case: usize| Vec::from_iter(rounds.iter().map(|it| Sample::from(it[case])));
    heading();
    for (case, name) in [
        (1, "Encapsulating, for a destination in the table"),
        (2, "The same, for one that is not"),
        (3, "The first, with a port's checks and counters"),
    ] {
        print_rows(name, Unit::Time, &samples(case), [("Two copies", &samples(0)[..])]);
    }
    Ok(())
}
