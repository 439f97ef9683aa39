//! A service for tests of calls, which checks every byte that it is sent.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use rdma_rpc::{Code, Request, Status};

use crate::pattern;

/// Replies with the request.
pub const ECHO: u32 = 0;
/// Never replies.
pub const HANG: u32 = 1;
/// Checks a request from [`checked_request`], and replies as that asks.
pub const CHECK: u32 = 2;
/// Replies with how many `CHECK` requests this process has found corrupt, in decimal.
pub const CORRUPTED: u32 = 3;

const HEADER_LEN: usize = 12;

/// A request of at least `len` bytes, whose reply is `pattern(seed + 1, reply_len)`.
pub fn checked_request(seed: u32, len: usize, reply_len: usize, delay_micros: u32) -> Vec<u8> {
    let mut request = Vec::new();
    [seed, reply_len as u32, delay_micros].into_iter().for_each(|field| request.put_u32(field));
    request.extend(pattern(seed as usize, len.saturating_sub(HEADER_LEN)));
    request
}

/// The handler of the methods above.
pub async fn handle(request: Request) -> Result<Bytes, Status> {
    // The status of a cancelled call reaches nobody, so corruption is counted as well.
    static CORRUPT: AtomicU64 = AtomicU64::new(0);
    match request.method() {
        ECHO => Ok(request.into_body()),
        HANG => std::future::pending().await,
        CHECK => {
            let mut body = request.into_body();
            let [seed, reply_len, delay] = [(); 3].map(|()| body.get_u32() as usize);
            if body != pattern(seed, body.len()) {
                CORRUPT.fetch_add(1, Ordering::Relaxed);
                return Err(Status::new(Code::DATA_LOSS, "the request is corrupt"));
            } else if delay > 0 {
                tokio::time::sleep(Duration::from_micros(delay as u64)).await;
            }
            Ok(pattern(seed + 1, reply_len).into())
        }
        CORRUPTED => Ok(CORRUPT.load(Ordering::Relaxed).to_string().into()),
        method => Err(Status::new(Code::UNIMPLEMENTED, format!("no method {method}"))),
    }
}
