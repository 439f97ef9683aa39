//! Buffers of mixed sizes within a budget.

use std::pin::pin;

use bytes::{BufMut, Bytes};
use futures::poll;
use rdma_async::{ErrorKind, ProtectionDomain, QueuePairOptions, SizeClassPool, Wait};
use rdma_tests::*;

#[test]
fn a_full_pool_serves_its_waiters_in_order_whatever_their_sizes() {
    run(async {
        let domain = ProtectionDomain::new(&device()).unwrap();
        let pool = SizeClassPool::new(&domain, 3000, 8192).unwrap();
        let mut small = Vec::from_iter(std::iter::from_fn(|| pool.try_take(1000).ok()));
        assert_eq!(small.len(), 8);
        let (mut cancelled, mut large) = (Box::pin(pool.take(1)), pin!(pool.take(4096)));
        assert!(poll!(&mut cancelled).is_pending() && poll!(&mut large).is_pending());
        drop((cancelled, small.pop()));
        assert_fails(pool.try_take(1), ErrorKind::WouldBlock, &["budget"]);
        assert!(poll!(&mut large).is_pending());
        let free = async { small.truncate(4) };
        assert_eq!(tokio::join!(biased; large, free).0.unwrap().capacity(), 4096);
        assert_fails(pool.take(4097).await, ErrorKind::InvalidInput, &["4096"]);
        assert_fails(SizeClassPool::new(&domain, 3000, 4000), ErrorKind::InvalidInput, &["budget"]);
    });
}

#[test]
fn buffers_of_many_sizes_carry_messages_and_become_bytes_uncopied() {
    on_both_runtimes(async || {
        let (near, far) = queue_pairs(&QueuePairOptions::new(), Wait::Sleep);
        let pool = SizeClassPool::new(near.domain(), 1 << 16, 1 << 18).unwrap();
        for len in (0..=16).map(|power| (1 << power) - 1) {
            far.post_recv(pool.take(len).await.unwrap()).unwrap();
            let mut message = pool.take(len).await.unwrap();
            message.put_slice(&pattern(len, len));
            near.send(message).await.unwrap();
            let received = far.recv().await.unwrap().into_buffer().unwrap();
            let (address, bytes) = (received.as_ptr(), Bytes::from(received));
            assert!(bytes == pattern(len, len) && (len == 0 || bytes.as_ptr() == address));
        }
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| pool.try_take(1 << 16).ok())).len(), 4);
    });
}
