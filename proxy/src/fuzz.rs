//! What the fuzz targets call. Each panics when its parser is wrong.

pub fn body(input: &[u8]) {
    crate::body::json::oracle::check(input);
}

pub fn events(stream: &[u8], steps: &[u8]) {
    crate::stream::events::check_any_split(stream, steps);
}

pub fn answer(answer: &[u8], steps: &[u8]) {
    crate::upstream::http1::oracle::check_any_split(answer, steps);
}

pub fn zmtp(stream: &[u8]) {
    let _ = crate::discovery::frames::check_any_frames(stream);
}

pub fn hints(bytes: &[u8]) {
    crate::cluster::hints::format::check_any_bytes(bytes);
}

pub fn registration(payload: &[u8]) {
    crate::discovery::registration::check_is_harmless(payload);
}
