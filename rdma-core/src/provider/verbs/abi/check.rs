//! Has a C compiler compare the declarations with the headers.

use std::io::Write;
use std::process::{Command, Stdio};

use super::{constants, extensions, ibv_send_wr, objects};
use crate::address::Mtu;
use crate::description::{GidKind, PortState};
use crate::work::Status;

/// Public types that carry verbs' numbers.
fn newtype_assertions() -> Vec<String> {
    let status = |status: Status| u32::from(status.code());
    [
        ("IBV_WC_SUCCESS", status(Status::SUCCESS)),
        ("IBV_WC_LOC_LEN_ERR", status(Status::LOCAL_LENGTH_ERROR)),
        ("IBV_WC_LOC_QP_OP_ERR", status(Status::LOCAL_OPERATION_ERROR)),
        ("IBV_WC_LOC_PROT_ERR", status(Status::LOCAL_PROTECTION_ERROR)),
        ("IBV_WC_WR_FLUSH_ERR", status(Status::FLUSHED)),
        ("IBV_WC_BAD_RESP_ERR", status(Status::BAD_RESPONSE)),
        ("IBV_WC_LOC_ACCESS_ERR", status(Status::LOCAL_ACCESS_ERROR)),
        ("IBV_WC_REM_INV_REQ_ERR", status(Status::REMOTE_INVALID_REQUEST)),
        ("IBV_WC_REM_ACCESS_ERR", status(Status::REMOTE_ACCESS_ERROR)),
        ("IBV_WC_REM_OP_ERR", status(Status::REMOTE_OPERATION_ERROR)),
        ("IBV_WC_RETRY_EXC_ERR", status(Status::RETRY_EXCEEDED)),
        ("IBV_WC_RNR_RETRY_EXC_ERR", status(Status::RNR_RETRY_EXCEEDED)),
        ("IBV_PORT_DOWN", PortState::DOWN.code().into()),
        ("IBV_PORT_INIT", PortState::INIT.code().into()),
        ("IBV_PORT_ARMED", PortState::ARMED.code().into()),
        ("IBV_PORT_ACTIVE", PortState::ACTIVE.code().into()),
        ("IBV_GID_TYPE_IB", GidKind::INFINIBAND.0),
        ("IBV_GID_TYPE_ROCE_V1", GidKind::ROCE_V1.0),
        ("IBV_GID_TYPE_ROCE_V2", GidKind::ROCE_V2.0),
        ("IBV_MTU_256", Mtu::MIN.code().into()),
        ("IBV_MTU_4096", Mtu::MAX.code().into()),
    ]
    .map(|(name, value)| format!("{name} == {value}"))
    .into()
}

fn union_assertions() -> Vec<String> {
    macro_rules! offsets {
            ($($member:ident.$field:ident),*) => { vec![$(format!(
                "offsetof(struct ibv_send_wr, wr.{}.{}) == {}",
                stringify!($member),
                stringify!($field),
                std::mem::offset_of!(ibv_send_wr, wr.$member.$field)
            )),*] };
        }
    let rdma = offsets!(rdma.remote_addr, rdma.rkey);
    let atomic = offsets!(atomic.remote_addr, atomic.compare_add, atomic.swap, atomic.rkey);
    [rdma, atomic, offsets!(ud.ah, ud.remote_qpn, ud.remote_qkey)].concat()
}

fn compiles(assertions: &[String]) -> bool {
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut source = compiler.stdin.take().unwrap();
    writeln!(source, "#include <stddef.h>\n#include <rdma/rdma_cma.h>").unwrap();
    writeln!(source, "#include <infiniband/mlx5dv.h>").unwrap();
    for assertion in assertions {
        writeln!(source, "_Static_assert({assertion}, \"{assertion}\");").unwrap();
    }
    drop(source);
    compiler.wait().unwrap().success()
}

#[test]
#[ignore = "needs a C compiler, libibverbs-dev and librdmacm-dev"]
fn the_abi_matches_the_c_headers() {
    let assertions = [
        objects::layout_assertions(),
        extensions::layout_assertions(),
        union_assertions(),
        constants::constant_assertions(),
        newtype_assertions(),
    ];
    assert!(compiles(&assertions.concat()));
    assert!(!compiles(&["sizeof(struct ibv_sge) == 1".to_owned()]), "nothing is checked");
}
