//! Checks that no file of `proxy/src` depends on itself through other files, so that the code can
//! be read from the bottom up.
//!
//! A file depends on the file that defines an item it names, however many re-exports lie between.
//! `mod` lines, re-exports and `#[cfg(test)]` code add no dependency.

mod cycles;
mod parse;
mod resolve;
mod tests;
