//! A device's memory, on the libibverbs double, for which any file that can be mapped is a dma-buf.

#![expect(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rdma_async::{
    Access, Device, ErrorKind, ForeignMemory, Page, ProtectionDomain, QueuePairOptions, Transfer,
    Wait,
};
use rdma_tests::*;
use rustix::fs::{MemfdFlags, memfd_create};

const LEN: usize = 3 << 20;
/// Past the range of made-up addresses, and not on a page.
const OFFSET: u64 = (1 << 30) + 4096 + 24;

/// The "device's" own way to its memory, and the library's.
fn dma_buf(bytes: &[u8], keeper: Arc<()>) -> (File, ForeignMemory) {
    let file = File::from(memfd_create("gpu", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(bytes, OFFSET).unwrap();
    let descriptor = file.try_clone().unwrap().into();
    // SAFETY: the descriptor keeps the memory allocated, and no reference points into it.
    (file, unsafe { ForeignMemory::from_dma_buf(descriptor, OFFSET, bytes.len(), keeper) })
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; LEN];
    file.read_exact_at(&mut bytes, OFFSET).unwrap();
    bytes
}

#[test]
#[ignore = "needs the libibverbs double: tests/system/run bulk"]
fn dma_bufs_are_written_read_and_revoked() {
    run(async {
        let (near, far) = queue_pairs(&QueuePairOptions::new(), Wait::Sleep);
        let (data, keeper) = (pattern(1, LEN), Arc::new(()));
        let (near_file, source) = dma_buf(&data, keeper.clone());
        let (far_file, target) = dma_buf(&vec![0; LEN], keeper.clone());
        let source = near.domain().register(source).unwrap();
        let target = far.domain().expose(target, Access::READ | Access::WRITE).unwrap();
        let remote = target.remote();

        // The first page is short enough to be posted inline, which would have the CPU read it.
        let pages = [Page::new(0, 0, 16), Page::new(16, 16, LEN - 16)];
        Transfer::write(&source, remote).pages(pages).over([&near]).await.unwrap();
        assert!(contents(&far_file) == data);
        far_file.write_all_at(&pattern(2, LEN), OFFSET).unwrap();
        Transfer::read(&source, remote).over([&near]).await.unwrap();
        assert!(contents(&near_file) == pattern(2, LEN));

        assert_fails(source.with_bytes(..1, |_| ()), ErrorKind::Unsupported, &["CPU"]);
        assert_fails(target.write_at(0, &[1]), ErrorKind::Unsupported, &["CPU"]);

        let target = target.revoke().unwrap();
        near_file.write_all_at(&data, OFFSET).unwrap();
        let late = Transfer::write(&source, remote).over([&near]).await;
        assert_fails(late, ErrorKind::RemoteAccess, &[]);
        assert!(contents(&far_file) == pattern(2, LEN));
        assert_eq!(Arc::strong_count(&keeper), 3);
        drop((target, source.release().await.unwrap()));
        assert_eq!(Arc::strong_count(&keeper), 1);
    });
}

#[test]
#[ignore = "needs the libibverbs double: tests/system/run bulk"]
fn a_descriptor_that_is_no_dma_buf_is_named() {
    let (pipe, _writer) = std::io::pipe().unwrap();
    // SAFETY: there is no memory, so no device gets access to any.
    let memory = unsafe { ForeignMemory::from_dma_buf(pipe.into(), 0, 64, ()) };
    let failure = ProtectionDomain::new(&device()).unwrap().register(memory).unwrap_err();
    assert!(failure.to_string().contains("64 bytes on double_eth from a dma-buf"), "{failure}");
    assert!(failure.into_inner().is_some());
}

#[test]
fn the_embedded_provider_refuses_a_dma_buf() {
    let domain = ProtectionDomain::new(&Device::open(Device::SOFT).unwrap()).unwrap();
    let refused = domain.register(dma_buf(&[0], Arc::default()).1);
    assert_fails(refused, ErrorKind::Unsupported, &["use an adapter"]);
}

#[test]
#[ignore = "needs the Soft-RoCE guest"]
fn soft_roce_refuses_a_dma_buf() {
    let refused =
        ProtectionDomain::new(&device()).unwrap().register(dma_buf(&[0], Arc::default()).1);
    assert_fails(refused, ErrorKind::Unsupported, &["rxe0", "driver"]);
}
