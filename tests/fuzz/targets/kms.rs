#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    kesbox_fuzz::kms::check(input);
});
