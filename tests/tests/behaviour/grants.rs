//! One connection's access to one range of an arena.

use std::sync::Arc;

use futures::FutureExt;
use rdma_async::{
    Access, Capabilities, Connection, ErrorKind, LocalMemory, ProtectionDomain, QueuePair,
    QueuePairOptions, ReadOnly, RemoteRegion, Transfer, Wait,
};
use rdma_tests::*;

const PAGE: usize = 4096;

/// An arena of three pages of sevens, the queue pair that grants it, and the peer.
fn arena() -> (LocalMemory<Vec<u8>>, QueuePair, QueuePair) {
    let (near, far) = queue_pairs(&QueuePairOptions::new(), Wait::Sleep);
    (near.domain().register(vec![7; 3 * PAGE]).unwrap(), near, far)
}

fn contents(arena: &LocalMemory<Vec<u8>>) -> Vec<u8> {
    arena.with_bytes(.., <[u8]>::to_vec).unwrap()
}

/// Another connection in the domain of `pair`.
fn second_connection(pair: &QueuePair) -> (QueuePair, QueuePair) {
    let [near, far] =
        [(); 2].map(|()| QueuePair::new(pair.domain(), &QueuePairOptions::new()).unwrap());
    near.connect(&far.endpoint().unwrap()).unwrap();
    far.connect(&near.endpoint().unwrap()).unwrap();
    (near, far)
}

#[test]
fn a_page_is_received_and_forwarded_while_its_neighbour_is_still_open() {
    run(async {
        let (arena, near, far) = arena();
        let first = arena.grant(..PAGE, Access::WRITE, &near).await.unwrap();
        let second = arena.grant(PAGE..2 * PAGE, Access::WRITE, &near).await.unwrap();
        far.write(filled(far.domain(), &pattern(1, PAGE)), first.remote()).await.unwrap();
        assert_fails(arena.with_bytes(..1, |_| ()), ErrorKind::WouldBlock, &["grant", "writes"]);
        first.revoke().await.unwrap();

        let readable = arena.grant(..PAGE, Access::READ, &near).await.unwrap();
        assert!(arena.with_bytes(..PAGE, |page| page == pattern(1, PAGE)).unwrap());
        let copy = far.read(far.domain().allocate(PAGE).unwrap(), readable.remote()).await.unwrap();
        assert!(*copy == *pattern(1, PAGE));
        // The arena is the source of this end's own transfer, into its own open page.
        let page = [rdma_async::Page::new(0, 0, PAGE)];
        Transfer::write(&arena, second.remote()).pages(page).over([&far]).await.unwrap();
        drop((second, readable));
        let expected = [pattern(1, PAGE), pattern(1, PAGE), vec![7; PAGE]].concat();
        assert!(arena.release().await.unwrap() == expected);
    });
}

#[test]
fn a_peer_that_oversteps_a_grant_changes_no_byte() {
    // Each case is the access, and the offset and the length of a write from the grant's start.
    let cases = [(Access::WRITE, -1, 8), (Access::WRITE, 1, PAGE), (Access::READ, 0, 8)];
    run(async {
        for (access, offset, len) in cases {
            let (arena, near, far) = arena();
            let grant = arena.grant(PAGE..2 * PAGE, access, &near).await.unwrap();
            let address = grant.remote().address().wrapping_add_signed(offset);
            let forged = RemoteRegion::new(address, len as u64, grant.remote().key());
            let refused = far.write(far.domain().allocate(len).unwrap(), forged).await;
            assert_fails(refused, ErrorKind::RemoteAccess, &[]);
            grant.revoke().await.unwrap();
            assert!(contents(&arena) == [7; 3 * PAGE]);
        }
    });
}

#[test]
fn a_key_ends_with_its_grant_even_if_the_range_is_granted_again() {
    run(async {
        for is_revoked in [true, false] {
            let (arena, near, far) = arena();
            let grant = arena.grant(.., Access::WRITE, &near).await.unwrap();
            let stale = grant.remote();
            if is_revoked {
                grant.revoke().await.unwrap()
            } else {
                drop(grant)
            }
            let next = arena.grant(.., Access::WRITE, &near).await.unwrap();
            let refused = far.write(far.domain().allocate(8).unwrap(), stale).await;
            assert_fails(refused, ErrorKind::RemoteAccess, &[]);
            drop(next);
            assert!(contents(&arena) == [7; 3 * PAGE]);
        }
    });
}

#[test]
fn a_key_works_on_another_connection_only_without_windows() {
    run(async {
        let (arena, near, _far) = arena();
        let (_other_near, stranger) = second_connection(&near);
        let grant = arena.grant(.., Access::READ, &near).await.unwrap();
        let read = stranger.read(near.domain().allocate(8).unwrap(), grant.remote()).await;
        assert_eq!(read.is_err(), device().capabilities().contains(Capabilities::WINDOWS));
    });
}

#[test]
fn a_grant_can_be_made_for_each_of_many_requests() {
    run(async {
        let (arena, near, far) = arena();
        // A window has 255 keys, so this goes through more than one.
        for round in 0..300_u64 {
            let grant = arena.grant(8..16, Access::WRITE, &near).await.unwrap();
            far.write(filled(far.domain(), &round.to_be_bytes()), grant.remote()).await.unwrap();
            grant.revoke().await.unwrap();
            assert!(arena.with_bytes(8..16, |word| word == round.to_be_bytes()).unwrap());
        }
    });
}

#[test]
fn a_grant_that_is_refused_names_the_conflict_and_changes_nothing() {
    run(async {
        let (arena, near, _far) = arena();
        let reading = arena.grant(10..20, Access::READ, &near).await.unwrap();
        let elsewhere = ProtectionDomain::new(&device()).unwrap().register(vec![0; 8]).unwrap();
        let constant = near.domain().register(ReadOnly(Arc::<[u8]>::from([1; 8]))).unwrap();
        let unconnected = QueuePair::new(near.domain(), &QueuePairOptions::new()).unwrap();
        let (end, invalid) = (3 * PAGE, ErrorKind::InvalidInput);
        for (refused, kind, word) in [
            (arena.grant(15.., Access::WRITE, &near).await, ErrorKind::WouldBlock, "offset 15"),
            (arena.grant(..=end, Access::READ, &near).await, invalid, "outside"),
            (arena.grant(end.., Access::READ, &near).await, invalid, "empty"),
            (arena.grant(.., Access::empty(), &near).await, invalid, "no operation"),
            (arena.grant(.., Access::READ, &unconnected).await, ErrorKind::NotConnected, "connect"),
            (elsewhere.grant(.., Access::READ, &near).await, invalid, "another protection domain"),
            (constant.grant(.., Access::ATOMIC, &near).await, invalid, "read-only"),
        ] {
            assert_fails(refused, kind, &[word]);
        }
        let held = arena.release().await.unwrap_err();
        assert!(held.to_string().contains("grant"), "{held}");
        reading.revoke().await.unwrap();
        held.into_inner().unwrap().with_bytes_mut(.., |_| ()).unwrap();
    });
}

#[test]
fn cancelling_a_grant_or_its_revocation_frees_the_range_and_spares_the_connection() {
    run(async {
        let (arena, near, far) = arena();
        // This send has no receive, so what is posted after it has to wait.
        let mut stalled = std::pin::pin!(near.send(near.domain().allocate(8).unwrap()));
        let grant = arena.grant(..PAGE, Access::WRITE, &near).await.unwrap();
        assert!(futures::poll!(&mut stalled).is_pending());
        drop(grant.revoke().now_or_never());
        drop(arena.grant(PAGE.., Access::WRITE, &near).now_or_never());
        far.post_recv(far.domain().allocate(8).unwrap()).unwrap();
        stalled.await.unwrap();
        assert!(arena.release().await.unwrap() == [7; 3 * PAGE]);
        near.flush().await.unwrap();
    });
}

#[test]
fn a_grant_outlives_its_memorys_handle_and_its_queue_pair() {
    run(async {
        let (arena, near, far) = arena();
        let grant = arena.grant(.., Access::READ, &near).await.unwrap();
        drop(arena);
        let copy = far.read(far.domain().allocate(8).unwrap(), grant.remote()).await.unwrap();
        assert_eq!(*copy, [7; 8]);
        drop((near, far));
        grant.revoke().await.unwrap();
    });
}

#[test]
fn read_only_memory_is_sent_written_and_read_in_place_by_many_at_once() {
    run(async {
        let (near, far) = queue_pairs(&QueuePairOptions::new(), Wait::Sleep);
        let (domain, weights) = (near.domain(), Arc::<[u8]>::from(pattern(2, PAGE)));
        let memory = domain.register(ReadOnly(weights.clone())).unwrap();
        let exposed = domain.expose(ReadOnly(weights.clone()), Access::READ).unwrap();
        let grant = memory.grant(.., Access::READ, &near).await.unwrap();
        let target = domain.expose(vec![0; PAGE], Access::WRITE).unwrap();
        far.post_recv(domain.allocate(PAGE).unwrap()).unwrap();
        let read = |remote| far.read(domain.allocate(PAGE).unwrap(), remote);
        let (sent, written, granted, of_exposed) = tokio::join!(
            memory.send(5.., &near),
            Transfer::write(&memory, target.remote()).over([&near]),
            read(grant.remote()),
            read(exposed.remote()),
        );
        sent.unwrap();
        written.unwrap();
        assert!(*far.recv().await.unwrap().into_buffer().unwrap() == weights[5..]);
        assert!(*granted.unwrap() == *weights && *of_exposed.unwrap() == *weights);

        let invalid = ErrorKind::InvalidInput;
        assert_fails(
            Transfer::read(&memory, target.remote()).over([&near]).await,
            invalid,
            &["read-only"],
        );
        assert_fails(memory.with_bytes_mut(.., |_| ()), invalid, &["read-only"]);
        assert_fails(exposed.write_at(0, &[0]), invalid, &["read-only"]);
        assert_fails(
            domain.expose(ReadOnly(weights.clone()), Access::WRITE),
            invalid,
            &["read-only"],
        );
        assert!(target.revoke().unwrap() == *weights);
    });
}

#[test]
#[allow(unsafe_code)]
fn a_file_that_is_open_only_for_reading_is_served_from_its_mapping() {
    run(async {
        let (near, far) = queue_pairs(&QueuePairOptions::new(), Wait::Sleep);
        let mut file = tempfile::NamedTempFile::new().unwrap();
        // SAFETY: the file is this test's own, and is not written while it is mapped.
        let map = |path: &_| unsafe {
            rdma_async::ForeignMemory::map_file(&std::fs::File::open(path).unwrap())
        };
        assert_fails(map(file.path()), ErrorKind::InvalidInput, &["0 bytes"]);
        std::io::Write::write_all(&mut file, &pattern(3, 5000)).unwrap();
        let memory = near.domain().register(map(file.path()).unwrap()).unwrap();
        let grant = memory.grant(.., Access::READ, &near).await.unwrap();
        let copy = far.read(far.domain().allocate(5000).unwrap(), grant.remote()).await.unwrap();
        assert!(*copy == *pattern(3, 5000));
        assert_fails(memory.with_bytes_mut(.., |_| ()), ErrorKind::InvalidInput, &["read-only"]);
    });
}

#[test]
fn two_ended_grants_open_a_range_and_close_it_again() {
    let server = async |connection: Connection| {
        let arena = connection.domain().register(vec![7; 3 * PAGE]).unwrap();
        let both = Access::READ | Access::WRITE;
        let grant = arena.grant(PAGE - 3..2 * PAGE + 5, both, &connection).await.unwrap();
        connection.send_slice(&grant.remote().to_bytes()).await.unwrap();
        message(&connection).await;
        grant.revoke().await.unwrap();
        // The client may break the connection before this has been acknowledged.
        let _ = connection.send_slice(b"revoked").await;
        while let Ok(Some(_)) = connection.recv().await {}
        assert!(
            contents(&arena) == [&[7; PAGE - 3], &*pattern(4, PAGE + 8), &[7; PAGE - 5]].concat()
        );
    };
    let client = async |connection: Connection| {
        let (remote, pair) = (region(&connection).await, connection.queue_pair());
        let mut buffer =
            pair.write(filled(pair.domain(), &pattern(4, PAGE + 8)), remote).await.unwrap();
        buffer.fill(0);
        assert!(*pair.read(buffer, remote).await.unwrap() == *pattern(4, PAGE + 8));
        connection.send_slice(b"done").await.unwrap();
        message(&connection).await;
        assert_fails(
            pair.write(filled(pair.domain(), &[0; 8]), remote).await,
            ErrorKind::RemoteAccess,
            &[],
        );
    };
    two_ended(&options(), server, client);
}
