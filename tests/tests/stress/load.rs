//! Many connections to one embedded server, and what is left of them afterwards.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rdma_tests::{Peer, Usage};

use crate::{NEVER, peer};

/// What tables and the main stack may keep of their growth, however many connections there were.
const KEPT: usize = 64 << 10;

/// Waits for `peer` to let go of all that it has taken since `start`. Closed connections are
/// remembered for four seconds.
pub fn assert_returns_to(start: Usage, peer: &mut Peer) {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let now = peer.usage();
        if (now.descriptors, now.threads) == (start.descriptors, start.threads)
            && now.heap <= start.heap + KEPT
            && now.mapped <= start.mapped + KEPT
        {
            return println!("from {start:?}\n  to {now:?}");
        }
        assert!(Instant::now() < deadline, "from {start:?} to {now:?}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// A server, its address, and a client.
fn ends(keep_alive: Duration) -> (Peer, SocketAddr, Peer) {
    let mut server = peer(keep_alive, NEVER);
    let address = server.listen();
    (server, address, peer(keep_alive, NEVER))
}

#[test]
fn a_thousand_connections_within_the_backlog_cost_ten_times_a_hundred_and_leave_nothing() {
    growth_is_linear(1000);
}

#[test]
fn a_thousand_connections_past_the_backlog_get_in_too() {
    growth_is_linear(128);
}

fn growth_is_linear(backlog: usize) {
    let [mut server, mut client] = [(); 2].map(|()| peer(Duration::from_secs(5), NEVER));
    server.ask(&format!("backlog {backlog}"));
    let address = server.listen();
    let starts = [server.usage(), client.usage()];
    let [few, many] = [100, 1000].map(|count| {
        let (start, _) = (Instant::now(), client.ask(&format!("open {address} {count}")));
        let (opened, usage) = (start.elapsed(), server.usage());
        let (start, _) = (Instant::now(), client.ask("close"));
        println!("{count}: opened in {opened:.0?}, closed in {:.0?}; {usage:?}", start.elapsed());
        assert_eq!(usage.threads, starts[0].threads);
        [
            usage.heap + usage.mapped - starts[0].heap - starts[0].mapped,
            usage.descriptors - starts[0].descriptors,
        ]
    });
    // Tables and shared queues grow in steps.
    assert!((0..2).all(|measure| many[measure] <= few[measure] * 11), "{few:?}, then {many:?}");
    assert_returns_to(starts[0], &mut server);
    assert_returns_to(starts[1], &mut client);
}

#[test]
#[ignore = "needs more than the usual hard limit of descriptors"]
fn ten_thousand_idle_clients_on_shared_receives_cost_under_16_kib_each() {
    const CLIENTS: usize = 10_000;
    // Keep-alives stay on, because their timers are part of the cost.
    let [mut server, mut client] = [(); 2].map(|()| peer(Duration::from_secs(60), NEVER));
    server.ask("share 64");
    let (address, start) = (server.listen(), server.usage());
    // Separate processes draw some of the same source ports, so those clients have to ask again.
    let mut clients = [(); 4].map(|()| peer(Duration::from_secs(60), NEVER));
    for client in &mut clients {
        client.ask("share 64");
        (0..CLIENTS / 400).for_each(|_| drop(client.ask(&format!("open {address} 100"))));
    }
    let end = server.usage();
    let [heap, resident] =
        [end.heap - start.heap, end.resident - start.resident].map(|all| all / CLIENTS);
    println!("each client: {resident} bytes resident, and {heap} of the heap; {end:?}");
    assert!(resident < 16 << 10);
    assert_eq!(server.counters()["receives"], CLIENTS);
    client.ask(&format!("stream {address} 48"));
}

fn cycles_leave_nothing(count: usize) {
    let (mut server, address, mut client) = ends(NEVER);
    let (starts, start) = ([server.usage(), client.usage()], Instant::now());
    client.ask(&format!("cycle {address} {count}"));
    println!("{count} cycles in {:.1?}", start.elapsed());
    assert_returns_to(starts[0], &mut server);
    assert_returns_to(starts[1], &mut client);
}

#[test]
fn a_thousand_cycles_leave_nothing() {
    cycles_leave_nothing(1000);
}

#[test]
#[ignore = "long"]
fn ten_thousand_cycles_leave_nothing() {
    cycles_leave_nothing(10_000);
}

#[test]
fn sixteen_senders_into_one_receiver_all_finish() {
    let mut receiver = peer(NEVER, NEVER);
    let (address, mut senders) = (receiver.listen(), [(); 16].map(|()| peer(NEVER, NEVER)));
    senders.iter_mut().for_each(|sender| sender.tell(&format!("stream {address} 48")));
    senders.iter_mut().for_each(|sender| drop(sender.answer()));
    assert_eq!(receiver.counters()["receives"], 16 * (1 + 48));
}

#[test]
fn without_keep_alives_idle_connections_wake_nobody() {
    let (server, address, mut client) = ends(NEVER);
    client.ask(&format!("open {address} 20"));
    // Timers that were set while connecting may fire once more.
    let is_still = |_| {
        let before = server.sleeps() + client.sleeps();
        std::thread::sleep(Duration::from_secs(2));
        server.sleeps() + client.sleeps() == before
    };
    assert!((0..5).any(is_still));
}

#[test]
fn a_keep_alive_costs_a_few_wake_ups() {
    let (mut server, address, mut client) = ends(Duration::from_millis(500));
    client.ask(&format!("open {address} 1"));
    let before = server.sleeps();
    std::thread::sleep(Duration::from_secs(3));
    let sleeps = (server.sleeps() - before) as u64;
    let probes = [&mut server, &mut client].map(|end| end.counters()["probes"].as_u64().unwrap());
    println!("{sleeps} wake-ups for {probes:?} keep-alives");
    assert!(sleeps <= 20 * (probes[0] + probes[1]));
}
