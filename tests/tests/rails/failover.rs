//! Transfers and messages while links are cut, flap, and hold packets back.

use std::time::Duration;

use futures::FutureExt;
use rdma_async::{
    Access, ConnectionOptions, ErrorKind, Page, Peer, PeerListener, PeerOptions, RemoteMemory,
    Transfer,
};
use rdma_tests::*;
use tokio::time::sleep;

use crate::links::{Links, State};

const LEN: usize = 512 << 10;

fn impatient() -> PeerOptions {
    let connection = ConnectionOptions::new().peer_timeout(Duration::from_millis(300));
    PeerOptions::new().connection(connection).rail_timeout(Duration::from_millis(8))
}

async fn peers(count: usize, options: &PeerOptions) -> (Peer, Peer) {
    let listener =
        PeerListener::bind_with((0..count).map(Links::server_address), options).await.unwrap();
    let client = Peer::connect_with(listener.local_addrs(), options).await.unwrap();
    let server = listener.accept().await.unwrap();
    tokio::join!(rails_up(&client, count), rails_up(&server, count));
    (client, server)
}

async fn persist(peer: &Peer, mut transfer: Transfer<'_>) -> usize {
    let mut resumed = 0;
    while let Err(failure) = peer.transfer(transfer).await {
        assert_eq!(failure.kind(), ErrorKind::PeerLost, "{failure}");
        peer.connected().await.unwrap();
        (transfer, resumed) = (failure.resume(), resumed + 1);
    }
    resumed
}

/// `RDMA_RUNS` sets the number of runs. Each is seeded by its number, though its timing is real.
#[test]
#[ignore = "needs the `rails` suite's network"]
fn whatever_the_links_do_every_byte_is_right_with_one_notice_and_nothing_after_it() {
    let runs = std::env::var("RDMA_RUNS").map_or(60, |runs| runs.parse().unwrap());
    let (links, mut failures, mut released, mut resumed) = (Links::get(), 0, 0, 0);
    for seed in 0..runs {
        run(async {
            let mut random = fastrand::Rng::with_seed(seed as u64);
            let count = random.usize(2..=Links::COUNT);
            let (client, server) = peers(count, &impatient()).await;
            let (writer, target) =
                if random.bool() { (&client, &server) } else { (&server, &client) };
            // The memory stays exposed, so that only the end of a rail can stop a late packet.
            let memory = target.domain().expose(vec![0; LEN], Access::WRITE).unwrap();
            let (data, remote) = (pattern(seed, LEN), memory.remote_memory());
            let source = writer.domain().register(data.clone()).unwrap();
            let contents = || {
                let mut bytes = vec![0; LEN];
                memory.read_at(0, &mut bytes).map(|()| bytes).unwrap()
            };

            // In one run of eight every link fails. Each that fails may come back at any moment.
            let (spared, mut mended) = (random.usize(..count), Vec::new());
            let is_any_spared = random.u8(..8) > 0;
            for link in (0..count).filter(|&link| link != spared || !is_any_spared) {
                let faults =
                    [State::Cut, State::CutTowardsClient, State::HoldingBack, State::HoldingBack];
                links.set_after(link, random.usize(..LEN / count), random.choice(faults).unwrap());
                if link == spared || random.bool() {
                    let latest = if link == spared { 600 } else { 30 };
                    mended.push((random.u64(..latest), link, random.usize(..LEN)));
                }
            }
            let flap = async |(millis, link, bytes)| {
                sleep(Duration::from_millis(millis)).await;
                links.set(link, State::Up);
                if link != spared {
                    links.set_after(link, bytes, State::HoldingBack);
                }
            };
            let write = persist(
                writer,
                Transfer::write_to(&source, &remote).with_notice(&seed.to_be_bytes()),
            );
            let take = async {
                assert_eq!(target.notice().await.unwrap(), seed.to_be_bytes());
                assert!(contents() == data, "seed {seed}: the notice came early");
                memory.write_at(0, &vec![0xee; LEN]).unwrap();
            };
            resumed +=
                tokio::join!(write, take, futures::future::join_all(mended.into_iter().map(flap)))
                    .0;

            released += links.release();
            // Each link delivers in order, so the late packets have come once its rail is up again.
            tokio::join!(rails_up(writer, count), rails_up(target, count));
            writer.send(b"over").await.unwrap();
            assert_eq!(target.recv().await.unwrap().unwrap(), b"over");
            assert!(contents() == [0xee; LEN], "seed {seed}: memory changed after the notice");
            assert!(target.notice().now_or_never().is_none(), "seed {seed}: two notices");
            failures += writer.rails().iter().map(|rail| rail.failures()).sum::<u64>();
        });
    }
    println!("{runs} runs: {failures} rails failed, {released} late packets, {resumed} resumed");
    assert!(failures > 0 && released > 0);
}

#[test]
#[ignore = "needs the `rails` suite's network"]
fn with_no_rail_left_each_cause_is_named_and_the_read_resumes_under_the_same_grant() {
    let links = Links::get();
    run(async {
        let (client, server) = peers(2, &impatient()).await;
        let arena = server.domain().register(pattern(1, LEN)).unwrap();
        let grant = server.grant(&arena, .., Access::READ).await.unwrap();
        let copy = client.domain().register(vec![0; LEN]).unwrap();
        (0..2).for_each(|link| links.set_after(link, LEN / 4, State::Cut));
        let failure =
            client.transfer(Transfer::read_from(&copy, grant.remote())).await.unwrap_err();
        let words = ["rail 0 to 10.0.0.2", "rail 1 to 10.1.0.2"];
        assert_fails(Err::<(), _>(failure.error().clone()), ErrorKind::PeerLost, &words);

        links.set(1, State::Up);
        client.connected().await.unwrap();
        persist(&client, failure.resume()).await;
        let progress = failure.into_inner().unwrap();
        assert!((1..LEN).contains(&progress.done().iter().map(Page::len).sum()));
        assert!(copy.release().await.unwrap() == pattern(1, LEN));
    });
}

#[test]
#[ignore = "needs the `rails` suite's network"]
fn messages_arrive_once_and_in_order_while_their_acknowledgements_are_lost() {
    let links = Links::get();
    run(async {
        let (client, server) = peers(2, &impatient()).await;
        let send = async {
            for number in 0..300_u32 {
                if number % 30 == 0 {
                    links.release();
                    rails_up(&client, 2).await;
                    links.set(number as usize / 30 % 2, State::CutTowardsClient);
                }
                client.send(&number.to_be_bytes()).await.unwrap();
            }
        };
        let receive = async {
            for number in 0..300_u32 {
                assert_eq!(server.recv().await.unwrap().unwrap(), number.to_be_bytes());
            }
        };
        tokio::join!(send, receive);
        assert!(client.rails().iter().any(|rail| rail.failures() > 0));
        links.release();
        client.close().await.unwrap();
        assert!(server.recv().await.unwrap().is_none());
    });
}

#[test]
#[ignore = "needs the `rails` suite's network"]
fn an_atomic_whose_answer_is_lost_is_not_repeated() {
    let links = Links::get();
    run(async {
        let (client, server) = peers(2, &impatient()).await;
        let word =
            server.domain().expose(rdma_async::Mapping::new(8).unwrap(), Access::ATOMIC).unwrap();
        let remote = RemoteMemory::from(word.remote());
        links.set(0, State::CutTowardsClient);
        assert!(client.fetch_add(&remote, 1).await.is_err());
        links.release();
        rails_up(&client, 2).await;
        assert_eq!(client.fetch_add(&remote, 0).await.unwrap(), 1);
    });
}

#[test]
#[ignore = "needs the `rails` suite's network"]
fn a_peer_ends_when_no_rail_comes_back() {
    let links = Links::get();
    run(async {
        let (client, _server) =
            peers(2, &impatient().rejoin_timeout(Duration::from_millis(100))).await;
        (0..2).for_each(|link| links.set(link, State::Cut));
        assert_fails(
            client.send(b"lost").await,
            ErrorKind::PeerLost,
            &["rejoin_timeout", "rail 1"],
        );
        assert_fails(client.recv().await, ErrorKind::PeerLost, &["rejoin_timeout"]);
    });
}
