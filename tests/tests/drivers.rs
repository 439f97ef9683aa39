//! The habits of real drivers, on the libibverbs double. The `drivers` suite runs each module with
//! the `DOUBLE_DRIVER` that it is named after.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};

use rdma_async::{
    Access, CompletionQueue, CompletionQueueOptions, Connection, ConnectionOptions,
    DatagramOptions, DatagramPair, Device, ErrorKind, Fields, Listener, Path, ProtectionDomain,
    QueuePair, QueuePairOptions, Request,
};
use rdma_tests::{assert_fails, filled, queue_pairs_on, run};

/// One of the double's own functions. `F` must be its type.
unsafe fn control<F: Copy>(name: &str) -> F {
    // SAFETY: the caller's promise, and the library is never unloaded.
    unsafe {
        let library = libloading::Library::new("libibverbs.so.1").unwrap();
        *std::mem::ManuallyDrop::new(library).get(name).unwrap()
    }
}

fn domain_on(device: &str) -> ProtectionDomain {
    ProtectionDomain::new(&Device::open(device).unwrap()).unwrap()
}

fn pairs_with(fields: Fields, options: &QueuePairOptions) -> (QueuePair, QueuePair) {
    let sizes = CompletionQueueOptions::new().require(fields);
    let queue = CompletionQueue::new(&Device::open("double_eth").unwrap(), &sizes).unwrap();
    queue_pairs_on(&queue, options)
}

fn pairs() -> (QueuePair, QueuePair) {
    pairs_with(Fields::empty(), &QueuePairOptions::new())
}

mod any_driver {
    use super::*;

    #[test]
    #[ignore = "needs the double"]
    fn an_empty_request_carries_nothing_before_or_after_a_batch() {
        run(async {
            let (left, right) = pairs();
            let domain = left.domain();
            left.execute(Request::probe()).await.unwrap();
            let memory = domain.expose(vec![0; 64], Access::WRITE).unwrap();
            let write = || Request::write(filled(domain, &[7; 64]), memory.remote());
            left.execute(vec![write(), Request::probe(), write()]).await.unwrap();
            left.execute(Request::probe()).await.unwrap();

            right.post_recv(domain.allocate(0).unwrap()).unwrap();
            left.send(domain.allocate(0).unwrap()).await.unwrap();
            assert_eq!(right.recv().await.unwrap().byte_len(), 0);
        });
    }

    #[test]
    #[ignore = "needs the double"]
    fn a_refused_post_names_the_drivers_error_and_not_a_stale_one() {
        run(async {
            let (pair, _peer) = pairs();
            let request = Request::send(filled(pair.domain(), b"refused"));
            std::fs::metadata("/no/such/file/leaves/errno/set").unwrap_err();
            // SAFETY: this is the function's type.
            unsafe { control::<extern "C" fn(c_int, bool)>("double_refuse_after")(0, false) };
            assert_fails(pair.execute(request).await, ErrorKind::ResourcesExhausted, &["error 12"]);
        });
    }

    #[test]
    #[ignore = "needs the double"]
    fn the_default_gid_is_of_this_network_namespace() {
        run(async {
            let (domain, own) = (domain_on("double_eth"), "127.0.0.1".parse().unwrap());
            assert_eq!(pairs().0.endpoint().unwrap().gid(), own);
            let pair = DatagramPair::new(&domain, &DatagramOptions::new()).unwrap();
            assert_eq!(pair.address().gid(), Some(own));
        });
    }

    #[test]
    #[ignore = "needs the double"]
    fn a_device_that_cannot_work_is_passed_over_and_refused_by_name() {
        run(async {
            assert_eq!(Device::preferred().unwrap().name(), Device::SOFT);
            for (name, reason) in
                [("double_efa", "EFA"), ("double_iwarp", "iWARP"), ("double_no_gid", "no GID")]
            {
                let (kind, words) = (ErrorKind::Unsupported, &[name, reason]);
                let options = ConnectionOptions::new().device(Device::open(name).unwrap());
                assert_fails(Listener::bind_with("0.0.0.0:0", &options).await, kind, words);
                assert_fails(Connection::connect_with("127.0.0.1:7", &options).await, kind, words);
                let pair = QueuePair::new(&domain_on(name), &QueuePairOptions::new());
                assert_fails(pair.and_then(|pair| pair.endpoint()), kind, &[reason]);
            }
        });
    }

    #[test]
    #[ignore = "needs the double"]
    fn a_datagram_pair_refuses_a_path_in_another_partition() {
        run(async {
            let pair = DatagramPair::new(&domain_on("double_ib"), &DatagramOptions::new()).unwrap();
            let elsewhere = pair.address().with_path(Path::new().p_key(0x8001));
            assert_fails(pair.address_handle(&elsewhere), ErrorKind::InvalidInput, &["p_key"]);
        });
    }

    #[test]
    #[ignore = "needs the double"]
    fn a_datagram_stays_in_its_partition() {
        run(async {
            let domain = domain_on("double_ib");
            let pair =
                |key| DatagramPair::new(&domain, &DatagramOptions::new().p_key(key)).unwrap();
            // The top bit of a key tells only the kind of membership.
            let (receiver, stranger, member) = (pair(0x8001), pair(0xffff), pair(0x0001));
            receiver.post_recv(domain.allocate(4096).unwrap()).unwrap();
            for (sender, text) in [(&stranger, "outside"), (&member, "inside")] {
                let handle = sender.address_handle(&receiver.address()).unwrap();
                sender.send_to(filled(&domain, text.as_bytes()), &handle).await.unwrap();
            }
            assert_eq!(receiver.recv().await.unwrap().payload(), b"inside");
            member
                .address_handle(&receiver.address().with_path(Path::new().p_key(0x8001)))
                .unwrap();
        });
    }

    #[test]
    #[ignore = "needs the double"]
    fn the_options_reach_the_driver() {
        run(async {
            let options = QueuePairOptions::new()
                .traffic_class(106)
                .retry_count(3)
                .rnr_retry_count(5)
                .rnr_timer(std::time::Duration::from_millis(5))
                .read_depth(4);
            let ((pair, _peer), mut values) = (pairs_with(Fields::empty(), &options), [0; 6]);
            // SAFETY: these are the functions' types.
            let (attributes, fences) = unsafe {
                let fences = control::<extern "C" fn() -> u32>("double_fences");
                (control::<extern "C" fn(u32, &mut [u8; 6])>("double_attributes"), fences)
            };
            attributes(pair.number(), &mut values);
            assert_eq!(values, [106, 3, 5, 18, 4, 4]);

            let before = fences();
            pair.execute(vec![Request::probe(), Request::probe().with_fence()]).await.unwrap();
            assert_eq!(fences(), before + 1);

            let refused = QueuePair::new(&domain_on("double_ib"), &options);
            assert_fails(refused, ErrorKind::Unsupported, &["traffic_class", "service level"]);
        });
    }

    #[test]
    #[ignore = "needs the double"]
    fn many_unread_events_stop_nothing() {
        const PATH_MIGRATED: c_int = 6;
        run(async {
            let (pair, _peer) = pairs();
            // SAFETY: this is the function's type.
            let raise =
                unsafe { control::<extern "C" fn(*const c_char, c_int)>("double_raise_event") };
            (0..10_000).for_each(|_| raise(c"double_eth".as_ptr(), PATH_MIGRATED));
            pair.execute(Request::probe()).await.unwrap();
        });
    }
}

mod mlx5 {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    #[ignore = "needs the double, as mlx5"]
    fn a_busy_wall_clock_loses_no_completion() {
        run(async {
            let (pair, _peer) = pairs_with(Fields::WALL_CLOCK, &QueuePairOptions::new());
            // SAFETY: this is the function's type.
            unsafe { control::<extern "C" fn(c_int)>("double_be_busy")(3) };
            // A time that came through ticks is exact only to a few of them.
            let (before, ticks) = (SystemTime::now(), Duration::from_nanos(50));
            let completion = pair.execute(Request::probe()).await.unwrap();
            let span = before - ticks..SystemTime::now() + ticks;
            assert!(span.contains(&completion.wall_clock().unwrap()));
            assert_eq!(completion.timestamp(), None, "raw ticks were not asked for");
        });
    }

    #[test]
    #[ignore = "needs the double, as mlx5"]
    fn a_shared_completion_queue_is_not_rounded_up_to_twice_its_size() {
        run(async {
            // SAFETY: this is the function's type.
            let entries = unsafe { control::<extern "C" fn() -> u32>("double_last_queue_entries") };
            let domain = domain_on("double_eth");
            let make = |_| QueuePair::new(&domain, &QueuePairOptions::new()).unwrap();
            let _first = make(0);
            assert_eq!(entries(), 1024);
            let _more: Vec<_> = (0..8).map(make).collect();
            assert_eq!(entries(), 4096);
        });
    }

    #[test]
    #[ignore = "needs the double, as mlx5"]
    fn a_request_past_the_ports_limit_is_refused_and_costs_nothing() {
        run(async {
            let (pair, _peer) = pairs();
            let anywhere = rdma_async::RemoteRegion::new(0, u64::MAX, 0);
            let request = Request::write(pair.domain().allocate((1 << 30) + 1).unwrap(), anywhere);
            assert_fails(pair.execute(request).await, ErrorKind::InvalidInput, &["1073741824"]);
            pair.execute(Request::probe()).await.unwrap();
        });
    }
}

/// The suite gives this network namespace 198.51.100.1 for these.
mod with_a_second_address {
    use super::*;

    #[test]
    #[ignore = "needs the double, and a network of its own"]
    fn a_queue_pair_keeps_the_gid_that_it_advertised() {
        run(async {
            // SAFETY: this is the function's type.
            let hide = unsafe { control::<extern "C" fn(bool)>("double_hide_foreign_gids") };
            let domain = domain_on("double_eth");
            let make = || QueuePair::new(&domain, &QueuePairOptions::new()).unwrap();
            let (left, right) = (make(), make());
            hide(true);
            let (near, far) = (left.endpoint().unwrap(), right.endpoint().unwrap());
            let datagrams = DatagramPair::new(&domain, &DatagramOptions::new()).unwrap();
            hide(false);
            assert_ne!(make().endpoint().unwrap().gid(), near.gid(), "the best GID has changed");

            left.connect(&far).unwrap();
            right.connect(&near).unwrap();
            left.execute(Request::probe()).await.unwrap();
            assert_eq!(left.endpoint().unwrap(), near);

            datagrams.post_recv(domain.allocate(4096).unwrap()).unwrap();
            let handle = datagrams.address_handle(&datagrams.address()).unwrap();
            datagrams.send_to(filled(&domain, b"x"), &handle).await.unwrap();
            assert_eq!(datagrams.recv().await.unwrap().sender().gid(), Some(near.gid()));
        });
    }
}
