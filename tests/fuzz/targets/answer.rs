#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // The first bytes say where the rest is split.
    if let Some((steps, answer)) = input.split_at_checked(4) {
        pdproxy::fuzz::answer(answer, steps);
    }
});
