//! The part of the libibverbs and librdmacm ABI that is used. Names are C's, and the test at the
//! end compares every size, offset and constant with the C headers.

#![allow(non_camel_case_types)]

use libc::{c_char, c_int, c_void};
use zerocopy::FromZeros;

/// Declares structs, and for the test the C assertions on them. A `whole` struct is one that this
/// crate allocates; of a `prefix` it reads only the start. Fields that start with `_` are filler,
/// and `as` gives a field's C path where that differs.
macro_rules! structs {
    ($($extent:ident $name:ident { $($field:ident $(as $path:literal)?: $type:ty,)* })*) => {
        $(structs!(@declare $extent $name { $($field: $type,)* });)*

        #[cfg(test)]
        fn layout_assertions() -> Vec<String> {
            let mut all = Vec::new();
            $(
                let name = concat!("struct ", stringify!($name));
                if stringify!($extent) == "whole" {
                    all.push(format!("sizeof({name}) == {}", size_of::<$name>()));
                }
                $(
                    let path = [$($path,)? stringify!($field)][0];
                    if !path.starts_with('_') {
                        let offset = std::mem::offset_of!($name, $field);
                        all.push(format!("offsetof({name}, {path}) == {offset}"));
                        all.push(format!("sizeof((({name} *)0)->{path}) == {}", size_of::<$type>()));
                    }
                )*
            )*
            all
        }
    };
    (@declare whole $name:ident { $($field:ident: $type:ty,)* }) => {
        #[derive(Clone, Copy, FromZeros)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)* }
    };
    (@declare prefix $name:ident { $($field:ident: $type:ty,)* }) => {
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)* }
    };
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        fn constant_assertions() -> Vec<String> {
            vec![$($(format!("{} == {}", stringify!($name), $name),)*)*]
        }
    };
}

pub type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub type ReqNotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
pub type PostSend =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;
pub type PostRecv =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;

structs! {
    prefix ibv_device {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
    }
    prefix ibv_context {
        device: *mut ibv_device,
        _ops_before: [usize; 11],
        poll_cq as "ops.poll_cq": Option<PollCq>,
        req_notify_cq as "ops.req_notify_cq": Option<ReqNotifyCq>,
        _ops_between: [usize; 12],
        post_send as "ops.post_send": Option<PostSend>,
        post_recv as "ops.post_recv": Option<PostRecv>,
    }
    prefix ibv_pd {
        context: *mut ibv_context,
    }
    prefix ibv_mr {
        _head: [usize; 4],
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    prefix ibv_comp_channel {
        context: *mut ibv_context,
        fd: c_int,
    }
    prefix ibv_cq {
        context: *mut ibv_context,
    }
    prefix ibv_qp {
        _head: [usize; 6],
        handle: u32,
        qp_num: u32,
    }
    whole ibv_device_attr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        _sizes: [u64; 3],
        _identity: [u32; 4],
        max_qp_wr: c_int,
        device_cap_flags: u32,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        _tables: [c_int; 2],
        max_qp_rd_atom: c_int,
        _responders: [c_int; 2],
        max_qp_init_rd_atom: c_int,
        _others: [c_int; 16],
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    whole ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: c_int,
        _counters: [u32; 4],
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        _link: [u8; 8],
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
    }
    whole ibv_gid_entry {
        _align: [u64; 0],
        gid: [u8; 16],
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    whole ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        _addressing: [u16; 3],
    }
    whole ibv_sge {
        addr: u64,
        length: u32,
        lkey: u32,
    }
    whole ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        remote_addr as "wr.rdma.remote_addr": u64,
        rkey as "wr.rdma.rkey": u32,
        _other_kinds: [u64; 9],
    }
    whole ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
    whole ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    whole ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut c_void,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
    }
    whole ibv_global_route {
        _align: [u64; 0],
        dgid: [u8; 16],
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    whole ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    whole ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        _draining: [u8; 2],
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alternate: [u8; 2],
        rate_limit: u32,
    }
    prefix rdma_event_channel {
        fd: c_int,
    }
    prefix rdma_cm_id {
        verbs: *mut ibv_context,
        _head: [usize; 3],
        source as "route.addr.src_storage": libc::sockaddr_storage,
        destination as "route.addr.dst_storage": libc::sockaddr_storage,
        _route: [u64; 7],
        ps: u32,
        port_num: u8,
    }
    whole rdma_conn_param {
        private_data: *const u8,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }
    prefix rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: u32,
        status: c_int,
        conn as "param.conn": rdma_conn_param,
    }
}

constants! {
    c_int {
        IBV_TRANSPORT_IB = 0,
        IBV_TRANSPORT_IWARP = 1,
        IBV_ACCESS_LOCAL_WRITE = 1,
        IBV_ACCESS_REMOTE_WRITE = 1 << 1,
        IBV_ACCESS_REMOTE_READ = 1 << 2,
        IBV_QP_STATE = 1,
        IBV_QP_ACCESS_FLAGS = 1 << 3,
        IBV_QP_PKEY_INDEX = 1 << 4,
        IBV_QP_PORT = 1 << 5,
        IBV_QP_AV = 1 << 7,
        IBV_QP_PATH_MTU = 1 << 8,
        IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10,
        IBV_QP_RNR_RETRY = 1 << 11,
        IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
        IBV_QP_MIN_RNR_TIMER = 1 << 15,
        IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
        IBV_QP_DEST_QPN = 1 << 20,
        RDMA_OPTION_ID = 0,
        RDMA_OPTION_ID_ACK_TIMEOUT = 3,
    }
    u8 {
        IBV_LINK_LAYER_INFINIBAND = 1,
        IBV_LINK_LAYER_ETHERNET = 2,
        IBV_QPF_GRH_REQUIRED = 1,
    }
    u32 {
        IBV_QPT_RC = 2,
        IBV_QPS_INIT = 1,
        IBV_QPS_RTR = 2,
        IBV_QPS_RTS = 3,
        IBV_QPS_ERR = 6,
        IBV_WR_RDMA_WRITE = 0,
        IBV_WR_RDMA_WRITE_WITH_IMM = 1,
        IBV_WR_SEND = 2,
        IBV_WR_SEND_WITH_IMM = 3,
        IBV_WR_RDMA_READ = 4,
        IBV_SEND_SIGNALED = 1 << 1,
        IBV_SEND_INLINE = 1 << 3,
        IBV_WC_RECV = 128,
        IBV_WC_RECV_RDMA_WITH_IMM = 129,
        IBV_WC_WITH_IMM = 1 << 1,
        RDMA_PS_TCP = 0x106,
        RDMA_CM_EVENT_ADDR_RESOLVED = 0,
        RDMA_CM_EVENT_ADDR_ERROR = 1,
        RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
        RDMA_CM_EVENT_ROUTE_ERROR = 3,
        RDMA_CM_EVENT_CONNECT_REQUEST = 4,
        RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
        RDMA_CM_EVENT_CONNECT_ERROR = 6,
        RDMA_CM_EVENT_UNREACHABLE = 7,
        RDMA_CM_EVENT_REJECTED = 8,
        RDMA_CM_EVENT_ESTABLISHED = 9,
        RDMA_CM_EVENT_DISCONNECTED = 10,
        RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use crate::{GidKind, Mtu, PortState, Status};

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
            ("IBV_PORT_DOWN", PortState::DOWN.0),
            ("IBV_PORT_INIT", PortState::INIT.0),
            ("IBV_PORT_ARMED", PortState::ARMED.0),
            ("IBV_PORT_ACTIVE", PortState::ACTIVE.0),
            ("IBV_GID_TYPE_IB", GidKind::INFINIBAND.0),
            ("IBV_GID_TYPE_ROCE_V1", GidKind::ROCE_V1.0),
            ("IBV_GID_TYPE_ROCE_V2", GidKind::ROCE_V2.0),
            ("IBV_MTU_256", Mtu::MIN.code().into()),
            ("IBV_MTU_4096", Mtu::MAX.code().into()),
        ]
        .map(|(name, value)| format!("{name} == {value}"))
        .into()
    }

    fn compiles(assertions: &[String]) -> bool {
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-xc", "-"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        let mut source = compiler.stdin.take().unwrap();
        writeln!(source, "#include <stddef.h>\n#include <rdma/rdma_cma.h>").unwrap();
        for assertion in assertions {
            writeln!(source, "_Static_assert({assertion}, \"{assertion}\");").unwrap();
        }
        drop(source);
        compiler.wait().unwrap().success()
    }

    #[test]
    #[ignore = "needs a C compiler, libibverbs-dev and librdmacm-dev"]
    fn the_abi_matches_the_c_headers() {
        let assertions =
            [super::layout_assertions(), super::constant_assertions(), newtype_assertions()];
        assert!(compiles(&assertions.concat()));
        assert!(!compiles(&["sizeof(struct ibv_sge) == 1".to_owned()]), "nothing is checked");
    }
}
