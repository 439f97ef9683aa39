//! Loads the libraries, once, and keeps them for the life of the process.

#![allow(unsafe_code)]

use std::sync::LazyLock;

use libc::{c_int, c_uint, c_void, sockaddr};

use super::abi::*;
use crate::error::{Error, ErrorKind, Result};

macro_rules! library {
    ($name:ident, $file:literal, $package:literal, $($symbol:ident: fn($($argument:ty),*) $(-> $result:ty)?;)* $(? $optional:ident: $type:ty;)*) => {
        pub struct $name {
            $(pub $symbol: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $optional: Option<$type>,)*
        }

        impl $name {
            pub fn get() -> Result<&'static Self> {
                static LOADED: LazyLock<Result<$name>> = LazyLock::new(|| {
                    $name::load().map_err(|error| not_loaded($file, $package, &error))
                });
                LOADED.as_ref().map_err(Error::clone)
            }

            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the library's constructors have no preconditions, each symbol is given
                // the type that its header declares, and the library is never unloaded.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(libloading::Library::new($file)?);
                    Ok(Self {
                        $($symbol: *library.get(stringify!($symbol))?,)*
                        $($optional: library.get(stringify!($optional)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

pub(crate) fn load_libraries() -> Result<()> {
    Ibverbs::get().and(Rdmacm::get()).map(drop)
}

fn not_loaded(file: &str, package: &str, error: &libloading::Error) -> Error {
    let cause = std::error::Error::source(error).unwrap_or(error);
    Error::new(ErrorKind::NoDevice, format!("{file} cannot be loaded ({cause}); install {package}"))
}

library! {
    Ibverbs, "libibverbs.so.1", "libibverbs and its providers, version 32 or later",
    ibv_get_device_list: fn(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list: fn(*mut *mut ibv_device);
    ibv_open_device: fn(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device: fn(*mut ibv_context) -> c_int;
    ibv_query_device: fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port: fn(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    _ibv_query_gid_table: fn(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    ibv_get_pkey_index: fn(*mut ibv_context, u8, u16) -> c_int;
    ibv_alloc_pd: fn(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd: fn(*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2: fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_dereg_mr: fn(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel: fn(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel: fn(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq: fn(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq: fn(*mut ibv_cq) -> c_int;
    ibv_get_cq_event: fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events: fn(*mut ibv_cq, c_uint);
    ibv_create_qp: fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp: fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp: fn(*mut ibv_qp) -> c_int;
    ibv_create_srq: fn(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq: fn(*mut ibv_srq) -> c_int;
    ibv_create_ah: fn(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah: fn(*mut ibv_ah) -> c_int;
    ibv_get_async_event: fn(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event: fn(*mut ibv_async_event);
    ? ibv_reg_dmabuf_mr: unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
}

library! {
    Rdmacm, "librdmacm.so.1", "librdmacm",
    rdma_create_event_channel: fn() -> *mut rdma_event_channel;
    rdma_destroy_event_channel: fn(*mut rdma_event_channel);
    rdma_create_id: fn(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
    rdma_destroy_id: fn(*mut rdma_cm_id) -> c_int;
    rdma_migrate_id: fn(*mut rdma_cm_id, *mut rdma_event_channel) -> c_int;
    rdma_set_option: fn(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
    rdma_bind_addr: fn(*mut rdma_cm_id, *const sockaddr) -> c_int;
    rdma_listen: fn(*mut rdma_cm_id, c_int) -> c_int;
    rdma_resolve_addr: fn(*mut rdma_cm_id, *const sockaddr, *const sockaddr, c_int) -> c_int;
    rdma_resolve_route: fn(*mut rdma_cm_id, c_int) -> c_int;
    rdma_init_qp_attr: fn(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    rdma_connect: fn(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_accept: fn(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_establish: fn(*mut rdma_cm_id) -> c_int;
    rdma_reject: fn(*mut rdma_cm_id, *const u8, u8) -> c_int;
    rdma_disconnect: fn(*mut rdma_cm_id) -> c_int;
    rdma_get_cm_event: fn(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    rdma_ack_cm_event: fn(*mut rdma_cm_event) -> c_int;
}

library! {
    Mlx5, "libmlx5.so.1", "the providers of libibverbs",
    mlx5dv_is_supported: fn(*mut ibv_device) -> bool;
    mlx5dv_get_clock_info: fn(*mut ibv_context, *mut mlx5dv_clock_info) -> c_int;
}
