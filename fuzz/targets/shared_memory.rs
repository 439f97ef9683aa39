#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| rdma_core::fuzzing::shared_memory(input));
