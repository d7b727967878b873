//! Narrows numbers for the formats that have 32 bits.

pub(crate) fn saturate(number: impl TryInto<u32>) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}
