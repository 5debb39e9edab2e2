#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ucr_test::fuzz::key(bytes));
