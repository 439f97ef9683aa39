//! Memory that the user owns: registered, exposed, revoked and taken back.

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;

use rdma_async::{
    Access, ErrorKind, ForeignMemory, HugePages, Mapping, ProtectionDomain, Storage, Transfer,
};
use rdma_tests::*;

const LEN: usize = 300_001;

/// Fills one `make()` by a WRITE and another by a READ, and gets both back where they were.
async fn round_trip<T: Storage + AsMut<[u8]>>(make: impl Fn(&ProtectionDomain) -> T) {
    let (near, far) = connections(&options()).await;
    let (mut target, mut copy) = (make(far.domain()), make(near.domain()));
    let addresses = [target.as_mut().as_ptr(), copy.as_mut().as_ptr()];
    let access = Access::READ | Access::WRITE | Access::RELAXED_ORDERING;
    let target = far.domain().expose(target, access).unwrap();
    let source = near.domain().register(pattern(1, LEN)).unwrap();
    let copy = near.domain().register(copy).unwrap();
    Transfer::write(&source, target.remote()).over([&near]).await.unwrap();
    Transfer::read(&copy, target.remote()).over([&near]).await.unwrap();
    let returned = [target.revoke().unwrap(), copy.release().await.unwrap()];
    for (mut storage, address) in returned.into_iter().zip(addresses) {
        assert!(storage.as_mut() == pattern(1, LEN));
        assert_eq!(storage.as_mut().as_ptr(), address);
    }
}

#[test]
fn every_kind_of_storage_is_used_in_place_and_comes_back() {
    run(async {
        round_trip(|_| vec![0; LEN]).await;
        round_trip(|_| vec![0; LEN].into_boxed_slice()).await;
        round_trip(|_| Mapping::new(LEN).unwrap()).await;
        round_trip(|_| Mapping::with_huge_pages(LEN, HugePages::Transparent).unwrap()).await;
        round_trip(|domain| domain.allocate(LEN).unwrap()).await;
    });
}

#[test]
#[ignore = "needs reserved huge pages: tests/system/run soft-roce"]
fn reserved_huge_pages_are_used() {
    let free = || {
        let path = "/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages";
        std::fs::read_to_string(path).unwrap().trim().parse::<usize>().unwrap()
    };
    let (before, mut mapping) = (free(), Mapping::with_huge_pages(1, HugePages::Reserved).unwrap());
    mapping[0] = 1;
    assert_eq!(free(), before - 1);
    run(round_trip(|_| Mapping::with_huge_pages(LEN, HugePages::Reserved).unwrap()));
}

#[test]
fn storage_that_holds_its_bytes_inline_works_too() {
    run(async {
        let (near, far) = connections(&options()).await;
        let target = far.domain().expose([0; 5], Access::WRITE).unwrap();
        let source = near.domain().register(*b"hello").unwrap();
        Transfer::write(&source, target.remote()).over([&near]).await.unwrap();
        assert_eq!(target.revoke().unwrap(), *b"hello");
    });
}

#[test]
fn after_revocation_a_write_fails_and_changes_nothing() {
    on_both_runtimes(async || {
        let (near, far) = connections(&options()).await;
        let target = far.domain().expose(vec![0; LEN], Access::WRITE).unwrap();
        let (remote, source) = (target.remote(), near.domain().register(vec![1; LEN]).unwrap());
        Transfer::write(&source, remote).over([&near]).await.unwrap();
        let bytes = target.revoke().unwrap();

        source.with_bytes_mut(.., |bytes| bytes.fill(2)).unwrap();
        let failure = Transfer::write(&source, remote).over([&near]).await.unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::RemoteAccess, "{failure}");
        assert_eq!(failure.into_inner().unwrap().done(), []);
        assert!(bytes == [1; LEN]);
    });
}

#[test]
#[expect(unsafe_code)]
fn foreign_memory_is_kept_until_it_is_dropped() {
    run(async {
        let (near, far) = connections(&options()).await;
        let mut bytes = pattern(2, LEN);
        let (start, keeper) = (NonNull::new(bytes.as_mut_ptr()).unwrap(), Arc::new(bytes));
        // SAFETY: the keeper owns the bytes, and nothing else accesses them.
        let foreign = unsafe { ForeignMemory::from_raw(start, LEN, keeper.clone()) };
        let source = far.domain().expose(foreign, Access::READ).unwrap();
        let copy = near.domain().register(vec![0; LEN]).unwrap();
        Transfer::read(&copy, source.remote()).over([&near]).await.unwrap();
        assert!(copy.release().await.unwrap() == pattern(2, LEN));
        assert_eq!(Arc::strong_count(&keeper), 2);
        drop(source);
        assert_eq!(Arc::strong_count(&keeper), 1);
    });
}

#[test]
#[expect(unsafe_code)]
fn a_device_address_that_no_driver_knows_is_refused() {
    let domain = ProtectionDomain::new(&device()).unwrap();
    // SAFETY: nothing is ever mapped in the first page, so no device gets access.
    let memory = unsafe { ForeignMemory::from_device_address(NonZeroUsize::MIN, 64, ()) };
    assert_fails(domain.register(memory), ErrorKind::Unsupported, &["device's"]);
}

#[test]
fn refused_storage_comes_back_with_the_cause() {
    let domain = ProtectionDomain::new(&device()).unwrap();
    let failure = domain.register(Vec::with_capacity(64)).unwrap_err();
    assert!(failure.to_string().contains("length is 0"), "{failure}");
    assert_eq!(failure.into_inner().unwrap().capacity(), 64);
    let failure = domain.expose(vec![7], Access::RELAXED_ORDERING).unwrap_err();
    assert_eq!(failure.into_inner().unwrap(), [7]);

    assert_fails(Mapping::new(0), ErrorKind::InvalidInput, &["0 bytes"]);
    assert_fails(Mapping::new(usize::MAX), ErrorKind::ResourcesExhausted, &["map"]);
}

#[test]
fn too_many_huge_pages_name_the_setting() {
    let too_many = Mapping::with_huge_pages(1 << 46, HugePages::Reserved);
    assert_fails(too_many, ErrorKind::ResourcesExhausted, &["vm.nr_hugepages"]);
}

#[test]
fn bytes_are_lent_to_many_readers_or_one_writer() {
    let memory = ProtectionDomain::new(&device()).unwrap().register(vec![0; 10]).unwrap();
    let busy = |result| assert_fails(result, ErrorKind::WouldBlock, &["offset 4", "in use"]);
    let while_reading = |_: &[u8]| {
        memory.with_bytes(.., |_| ()).unwrap();
        busy(memory.with_bytes_mut(4.., |_| ()));
        memory.with_bytes_mut(5.., |bytes| bytes.fill(1)).unwrap();
    };
    memory.with_bytes(..=4, while_reading).unwrap();
    memory.with_bytes_mut(4..5, |_| busy(memory.with_bytes(.., |_| ()))).unwrap();
    assert_eq!(memory.with_bytes(3..7, <[u8]>::to_vec).unwrap(), [0, 0, 1, 1]);
    assert_fails(memory.with_bytes(..11, |_| ()), ErrorKind::InvalidInput, &["11", "10"]);
    assert_fails(memory.with_bytes(11.., |_| ()), ErrorKind::InvalidInput, &["11..10"]);
    assert_fails(memory.with_bytes(..=usize::MAX, |_| ()), ErrorKind::InvalidInput, &["outside"]);
}
