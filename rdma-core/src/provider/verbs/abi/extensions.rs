//! The extended verbs, which are reached through a table in front of the context.

use libc::{c_int, c_uint, c_void};
use zerocopy::FromZeros;

use super::*;

/// What a context's `abi_compat` holds if the table is there.
pub const ABI_IS_EXTENDED: usize = usize::MAX;
/// In `device_cap_flags_ex`, on kernels that had the Omni-Path VNIC. The headers have no name for it.
pub const DEVICE_RDMA_NETDEV_OPA: u64 = 1 << 35;

/// Null unless its field was asked for.
pub type Reader<T> = Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> T>;
pub type Create<Parent, Attributes, T> =
    Option<unsafe extern "C" fn(*mut Parent, *mut Attributes) -> *mut T>;
pub type Destroy<T> = Option<unsafe extern "C" fn(*mut T) -> c_int>;
pub type Call<T, Attributes> = Option<unsafe extern "C" fn(*mut T, *mut Attributes) -> c_int>;
pub type QueryDeviceEx =
    unsafe extern "C" fn(*mut ibv_context, *const c_void, *mut ibv_device_attr_ex, usize) -> c_int;
pub type PostWqRecv =
    unsafe extern "C" fn(*mut ibv_wq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int;

structs! {
    suffix verbs_context {
        destroy_rwq_ind_table: Destroy<ibv_rwq_ind_table>,
        create_rwq_ind_table: Create<ibv_context, ibv_rwq_ind_table_init_attr, ibv_rwq_ind_table>,
        destroy_wq: Destroy<ibv_wq>,
        modify_wq: Call<ibv_wq, ibv_wq_attr>,
        create_wq: Create<ibv_context, ibv_wq_init_attr, ibv_wq>,
        query_rt_values: Call<ibv_context, ibv_values_ex>,
        create_cq_ex: Create<ibv_context, ibv_cq_init_attr_ex, ibv_cq_ex>,
        _private: usize,
        query_device_ex: Option<QueryDeviceEx>,
        ibv_destroy_flow: Destroy<ibv_flow>,
        _second_placeholder: usize,
        ibv_create_flow: Create<ibv_qp, ibv_flow_attr, ibv_flow>,
        _before_pairs: [usize; 2],
        create_qp_ex: Create<ibv_context, ibv_qp_init_attr_ex, ibv_qp>,
        _xrc: [usize; 5],
        sz: usize,
    }
    // The call is told this length, and fills in no more.
    start ibv_device_attr_ex {
        orig_attr: ibv_device_attr,
        _paging: [u64; 4],
        completion_timestamp_mask: u64,
        hca_core_clock: u64,
        device_cap_flags_ex: u64,
        _segmentation: [u32; 2],
        hashing_pair_types as "rss_caps.supported_qpts": u32,
        _hashing: [u32; 7],
        max_wq_type_rq: u32,
        _pacing: [u32; 3],
        raw_packet_caps: u32,
    }
    whole ibv_values_ex {
        comp_mask: u32,
        seconds as "raw_clock.tv_sec": i64,
        ticks as "raw_clock.tv_nsec": u64,
    }
    whole mlx5dv_clock_info {
        nsec: u64,
        last_cycles: u64,
        frac: u64,
        mult: u32,
        shift: u32,
        mask: u64,
    }
    whole ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }
    whole ibv_poll_cq_attr {
        comp_mask: u32,
    }
    prefix ibv_cq_ex {
        _head: [usize; 4],
        mutex: libc::pthread_mutex_t,
        cond: libc::pthread_cond_t,
        _events: [u32; 3],
        status: u32,
        wr_id: u64,
        start_poll: Call<ibv_cq_ex, ibv_poll_cq_attr>,
        next_poll: Reader<c_int>,
        end_poll: Reader<()>,
        read_opcode: Reader<u32>,
        read_vendor_err: Reader<u32>,
        read_byte_len: Reader<u32>,
        read_imm_data: Reader<u32>,
        read_qp_num: Reader<u32>,
        read_src_qp: Reader<u32>,
        read_wc_flags: Reader<c_uint>,
        read_slid: Reader<u32>,
        read_sl: Reader<u8>,
        read_dlid_path_bits: Reader<u8>,
        read_completion_ts: Reader<u64>,
        read_cvlan: Reader<u16>,
        _tags: [usize; 2],
        read_completion_wallclock_ns: Reader<u64>,
    }
    whole ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        xrcd: *mut c_void,
        create_flags: u32,
        max_tso_header: u16,
        rwq_ind_tbl: *mut ibv_rwq_ind_table,
        rx_hash_conf: ibv_rx_hash_conf,
        source_qpn: u32,
        send_ops_flags: u64,
    }
    whole ibv_rx_hash_conf {
        rx_hash_function: u8,
        rx_hash_key_len: u8,
        rx_hash_key: *mut u8,
        rx_hash_fields_mask: u64,
    }
    whole ibv_wq_init_attr {
        wq_context: *mut c_void,
        wq_type: u32,
        max_wr: u32,
        max_sge: u32,
        pd: *mut ibv_pd,
        cq: *mut ibv_cq,
        comp_mask: u32,
        create_flags: u32,
    }
    whole ibv_wq_attr {
        attr_mask: u32,
        wq_state: u32,
        _others: [u32; 3],
    }
    prefix ibv_wq {
        _head: [usize; 6],
        post_recv: Option<PostWqRecv>,
        mutex: libc::pthread_mutex_t,
        cond: libc::pthread_cond_t,
        events_completed: u32,
    }
    whole ibv_rwq_ind_table_init_attr {
        log_ind_tbl_size: u32,
        ind_tbl: *mut *mut ibv_wq,
        comp_mask: u32,
    }
    prefix ibv_rwq_ind_table {
        context: *mut ibv_context,
    }
    whole ibv_flow_attr {
        comp_mask: u32,
        kind as "type": u32,
        size: u16,
        priority: u16,
        num_of_specs: u8,
        port: u8,
        flags: u32,
    }
    whole ibv_flow_spec_eth {
        kind as "type": u32,
        size: u16,
        destination as "val.dst_mac": [u8; 6],
        _other_values: [u16; 5],
        destination_mask as "mask.dst_mac": [u8; 6],
        _other_masks: [u16; 5],
    }
    prefix ibv_flow {
        comp_mask: u32,
    }
}
