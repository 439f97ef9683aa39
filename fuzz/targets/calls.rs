#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| rdma_rpc::fuzz_messages(input));
