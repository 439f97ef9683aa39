//! The structs of the original verbs, and of the connection manager.

use libc::{c_char, c_int, c_void};
use zerocopy::FromZeros;

pub type PollCq = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
pub type ReqNotifyCq = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;
pub type PostSend =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;
pub type AllocMw = unsafe extern "C" fn(*mut ibv_pd, u32) -> *mut ibv_mw;
pub type DeallocMw = unsafe extern "C" fn(*mut ibv_mw) -> c_int;
pub type PostRecv =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;
pub type PostSrqRecv =
    unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;

/// What a request binds a memory window to. C gives this no name, and nests its last four fields.
#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct Binding {
    pub mw: *mut ibv_mw,
    pub rkey: u32,
    pub mr: *mut ibv_mr,
    pub addr: u64,
    pub length: u64,
    pub mw_access_flags: u32,
}

/// Where a send request goes. C gives these four no names.
#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub union Target {
    pub rdma: RdmaTarget,
    pub atomic: AtomicTarget,
    pub ud: DatagramTarget,
}

#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct RdmaTarget {
    pub remote_addr: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct AtomicTarget {
    pub remote_addr: u64,
    pub compare_add: u64,
    pub swap: u64,
    pub rkey: u32,
}

#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct DatagramTarget {
    pub ah: *mut ibv_ah,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

structs! {
    prefix ibv_device {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
    }
    prefix ibv_context {
        device: *mut ibv_device,
        _ops_before: [usize; 7],
        alloc_mw as "ops.alloc_mw": Option<AllocMw>,
        _bind_mw: usize,
        dealloc_mw as "ops.dealloc_mw": Option<DeallocMw>,
        _create_cq: usize,
        poll_cq as "ops.poll_cq": Option<PollCq>,
        req_notify_cq as "ops.req_notify_cq": Option<ReqNotifyCq>,
        _ops_of_queues: [usize; 7],
        post_srq_recv as "ops.post_srq_recv": Option<PostSrqRecv>,
        _ops_of_pairs: [usize; 4],
        post_send as "ops.post_send": Option<PostSend>,
        post_recv as "ops.post_recv": Option<PostRecv>,
        _ops_after: [usize; 5],
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: std::cell::UnsafeCell<libc::pthread_mutex_t>,
        abi_compat: usize,
    }
    prefix ibv_pd {
        context: *mut ibv_context,
    }
    prefix ibv_mw {
        _head: [usize; 2],
        rkey: u32,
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
    prefix ibv_srq {
        context: *mut ibv_context,
    }
    prefix ibv_ah {
        context: *mut ibv_context,
    }
    whole ibv_async_event {
        element: *mut c_void,
        event_type: u32,
    }
    whole ibv_srq_init_attr {
        srq_context: *mut c_void,
        max_wr as "attr.max_wr": u32,
        max_sge as "attr.max_sge": u32,
        srq_limit as "attr.srq_limit": u32,
    }
    prefix ibv_qp {
        _head: [usize; 5],
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
    }
    whole ibv_device_attr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        _sizes: [u64; 3],
        vendor_id: u32,
        _identity: [u32; 3],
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
        max_ee_init_rd_atom: c_int,
        atomic_cap: u32,
        _groups: [c_int; 8],
        max_ah: c_int,
        _fast_regions: [c_int; 2],
        max_srq: c_int,
        _shared_sizes: [c_int; 2],
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    whole ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        _counters: [u32; 2],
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
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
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
        wr: Target,
        _xrc: u64,
        bind_mw: Binding,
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
        srq: *mut ibv_srq,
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
        _gids: [u64; 5],
        path as "route.path_rec": *const ibv_sa_path_rec,
        _path_count: u64,
        ps: u32,
        port_num: u8,
    }
    prefix ibv_sa_path_rec {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: u16,
        slid: u16,
        _raw_traffic: c_int,
        flow_label: u32,
        hop_limit: u8,
        traffic_class: u8,
        _reversible: c_int,
        _numb_path: u8,
        pkey: u16,
        sl: u8,
        _mtu_selector: u8,
        mtu: u8,
        _rate_selector: u8,
        rate: u8,
        _packet_life_time_selector: u8,
        packet_life_time: u8,
    }
    whole ibv_path_data {
        flags: u32,
        _reserved: u32,
        _service_id: u64,
        dgid as "path.dgid": [u8; 16],
        sgid as "path.sgid": [u8; 16],
        dlid as "path.dlid": u16,
        slid as "path.slid": u16,
        flow_and_hops as "path.flowlabel_hoplimit": u32,
        traffic_class as "path.tclass": u8,
        reversible as "path.reversible_numpath": u8,
        pkey as "path.pkey": u16,
        sl as "path.qosclass_sl": u16,
        mtu as "path.mtu": u8,
        rate as "path.rate": u8,
        packet_life_time as "path.packetlifetime": u8,
        _rest: [u8; 7],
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
