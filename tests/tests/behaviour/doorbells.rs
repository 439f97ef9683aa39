//! Under load, a byte stream's messages share doorbells. Each doorbell has one send completion.

use rdma_async::{ByteStream, ConnectionOptions};
use rdma_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The writer's messages and doorbells for `count` flushed writes of `len` bytes.
async fn cost_of(count: u64, len: usize, options: ConnectionOptions) -> (u64, u64) {
    let (near, far) = connections(&options.device(device()).keep_alive(None)).await;
    let pair = near.queue_pair().clone();
    let (mut writer, mut reader) = (ByteStream::new(near).unwrap(), ByteStream::new(far).unwrap());
    let write = async {
        let bytes = vec![7; len];
        for _ in 0..count {
            writer.write_all(&bytes).await.unwrap();
            writer.flush().await.unwrap();
        }
        writer.shutdown().await.unwrap();
    };
    let mut bytes = Vec::new();
    let (read, ()) = tokio::join!(reader.read_to_end(&mut bytes), write);
    assert_eq!(read.unwrap(), count as usize * len);
    let counters = pair.counters();
    (counters.operations(), counters.doorbells())
}

#[test]
fn eight_small_flushed_writes_need_at_most_one_doorbell() {
    let (_, doorbells) = run(cost_of(4000, 64, ConnectionOptions::for_streams()));
    assert!(doorbells <= 4000 / 8, "{doorbells}");
}

#[test]
fn eight_full_messages_need_at_most_one_doorbell_in_a_window_of_sixty_four() {
    let options = ConnectionOptions::for_streams().max_message_size(1024).receive_depth(68);
    let (messages, doorbells) = run(cost_of(16, 64 * 1024, options));
    assert!(messages >= 1024 && doorbells <= messages / 8, "{doorbells} for {messages}");
}
