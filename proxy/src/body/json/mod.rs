//! Finds the members of a JSON object in one pass, and replaces some without a copy.

pub(crate) mod known_members;
mod member;
mod names;
#[cfg(any(test, fuzzing))]
pub(crate) mod oracle;
pub(crate) mod scan;
mod skip;
pub(crate) mod splice;

pub(crate) use self::{
    member::{Contents, Gap, Key, Object, Summary, unquote},
    scan::{HUGE, MAX_WORD, RawMember, Result, ScanError, Scanner, each_member, inner_members},
    splice::{BodyEdit, Chunks, LongMember, MemberChange},
};
