//! Rails on two Soft-RoCE devices, and on one of them beside the embedded provider.

use std::future::poll_fn;
use std::pin::pin;
use std::process::Command;
use std::time::Duration;

use rdma_async::{Access, Device, Peer, PeerListener, PeerOptions, Transfer};
use rdma_tests::*;

const LEN: usize = 4 << 20;
const RXE0: (&str, &str) = ("192.0.2.2:0", "rxe0");
const RXE1: (&str, &str) = ("198.51.100.1:0", "rxe1");
const EMBEDDED: (&str, &str) = ("127.0.0.1:0", "soft");

/// Writes over a rail to each address, which must be on the named device, and reads the data back.
/// `meanwhile` runs during a write, once both rails have carried some of it. Returns each rail's
/// failures.
async fn there_and_back(rails: [(&str, &str); 2], mut meanwhile: Option<fn()>) -> Vec<u64> {
    // On an emulated CPU a healthy rail can be silent for long.
    let options = PeerOptions::new().rail_timeout(Duration::from_secs(2));
    let listener = PeerListener::bind_with(rails.map(|rail| rail.0), &options).await.unwrap();
    let client = Peer::connect_with(listener.local_addrs(), &options).await.unwrap();
    let server = listener.accept().await.unwrap();
    tokio::join!(rails_up(&client, 2), rails_up(&server, 2));
    let devices =
        Vec::from_iter(client.rails().iter().map(|it| it.device().unwrap().name().to_owned()));
    assert_eq!(devices, rails.map(|rail| rail.1));

    let arena = server.domain().register(vec![0; LEN]).unwrap();
    let grant = server.grant(&arena, .., Access::READ | Access::WRITE).await.unwrap();
    let carried = || [0, 1].map(|rail| client.rails()[rail].bytes());
    // One rail may finish all the rest before the other has finished its first slice. The write is
    // then repeated, with other data, so that an earlier one cannot hide a loss.
    let mut seed = 0;
    let data = loop {
        seed += 1;
        let (data, before) = (pattern(seed, LEN), carried());
        let source = client.domain().register(data.clone()).unwrap();
        let transfer = Transfer::write_to(&source, grant.remote()).with_notice(b"in");
        let mut write = pin!(client.transfer(transfer));
        let shares = || [0, 1].map(|rail| carried()[rail] - before[rail]);
        let written = poll_fn(|cx| {
            let [first, second] = shares();
            let is_under_way = first > 0 && second > 0 && first + second < LEN as u64;
            meanwhile.take_if(|_| is_under_way).inspect(|interfere| interfere());
            write.as_mut().poll(cx)
        });
        written.await.unwrap();
        assert_eq!(server.notice().await.unwrap(), b"in");
        if meanwhile.is_none() && !shares().contains(&0) {
            break data;
        }
        assert!(seed < 10, "the rails carried {:?} bytes", shares());
    };
    let copy = client.domain().register(vec![0; LEN]).unwrap();
    client.transfer(Transfer::read_from(&copy, grant.remote())).await.unwrap();
    grant.revoke().await.unwrap();
    assert!(arena.release().await.unwrap() == data && copy.release().await.unwrap() == data);
    client.rails().iter().map(|rail| rail.failures()).collect()
}

#[test]
#[ignore = "needs the Soft-RoCE guest, with a second device"]
fn two_adapters_share_a_transfer() {
    assert_eq!(run(there_and_back([RXE0, RXE1], None)), [0, 0]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn an_adapter_and_the_embedded_provider_share_a_transfer() {
    assert_eq!(run(there_and_back([RXE0, EMBEDDED], None)), [0, 0]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest, whose second device it removes"]
fn removal_of_a_device_in_mid_transfer_loses_nothing() {
    // This blocks the runtime, so the transfer cannot finish before the removal has begun.
    let remove = || {
        // The kernel finishes the removal only once this process has ended.
        assert!(
            Command::new("sh").args(["-c", "rdma link delete rxe1 &"]).status().unwrap().success()
        );
        while Device::list().iter().any(|device| device.name() == "rxe1") {
            std::thread::sleep(Duration::from_millis(20));
        }
    };
    assert_eq!(run(there_and_back([RXE0, RXE1], Some(remove))), [0, 1]);
}
