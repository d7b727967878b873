//! Puts the forward declarations in an object's BTF in order of name.
//!
//! LLVM writes them in the order of their addresses on its own heap, so two links of the same
//! source can differ. They are the last types, and their names are the last strings.

use std::{ffi::CStr, ops::Range};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection};

/// Where the header says how long it is, and where the two tables are.
const HEADER_LENGTH: usize = 4;
const TYPE_TABLE: usize = 8;
const STRING_TABLE: usize = 16;

/// A type starts with three words: its name, its kind, and its size or the type that it refers to.
const INFO: usize = 4;
const TARGET: usize = 8;
const RECORD_LENGTH: usize = 12;

const FORWARD: u32 = 7;
/// Pointer, typedef, volatile, const, restrict and type tag: all that LLVM points at a declaration.
const REFERRING: [u32; 6] = [2, 8, 9, 10, 11, 18];

struct Record {
    id: u32,
    at: usize,
    kind: u32,
}

pub fn sort_declarations(elf: &mut [u8]) -> Result<()> {
    let (start, length) = object::File::parse(&*elf)?
        .section_by_name(".BTF")
        .and_then(|section| section.file_range())
        .context("the object has no BTF")?;
    sort_section(&mut elf[start as usize..][..length as usize])
}

fn sort_section(btf: &mut [u8]) -> Result<()> {
    let original = btf.to_vec();
    let strings = table(&original, STRING_TABLE);
    let records = records(&original);
    let slots: Vec<_> = records.iter().filter(|it| it.kind == FORWARD).collect();

    let mut declarations = Vec::new();
    for &slot in &slots {
        let name_at = strings.start + word(&original, slot.at) as usize;
        let name = CStr::from_bytes_until_nul(&original[name_at..])?.to_bytes_with_nul();
        declarations.push((name, name_at, slot));
    }
    declarations.sort_by_key(|(name, ..)| *name);

    let names_length: usize = declarations.iter().map(|(name, ..)| name.len()).sum();
    let mut next_name = strings.end - names_length;
    ensure!(
        declarations.iter().all(|&(_, at, _)| at >= next_name),
        "the names of the BTF's forward declarations are not its last strings"
    );

    for ((name, _, old), new) in declarations.into_iter().zip(slots) {
        btf[next_name..][..name.len()].copy_from_slice(name);
        set_word(btf, new.at, (next_name - strings.start) as u32);
        set_word(btf, new.at + INFO, word(&original, old.at + INFO));
        next_name += name.len();
        for record in records.iter().filter(|it| REFERRING.contains(&it.kind)) {
            if word(&original, record.at + TARGET) == old.id {
                set_word(btf, record.at + TARGET, new.id);
            }
        }
    }
    Ok(())
}

fn records(btf: &[u8]) -> Vec<Record> {
    let Range { start: mut at, end } = table(btf, TYPE_TABLE);
    let mut records = Vec::new();
    while at < end {
        let info = word(btf, at + INFO);
        let (kind, members) = (info >> 24 & 0x1f, usize::from(info as u16));
        let id = records.len() as u32 + 1;
        records.push(Record { id, at, kind });
        at += RECORD_LENGTH + trailer_length(kind, members);
    }
    records
}

fn trailer_length(kind: u32, members: usize) -> usize {
    match kind {
        1 | 14 | 17 => 4,                // integer, variable, declaration tag
        3 => 12,                         // array
        6 | 13 => 8 * members,           // enum, function prototype
        4 | 5 | 15 | 19 => 12 * members, // struct, union, data section, 64-bit enum
        _ => 0,
    }
}

fn table(btf: &[u8], field: usize) -> Range<usize> {
    let start = (word(btf, HEADER_LENGTH) + word(btf, field)) as usize;
    start..start + word(btf, field + 4) as usize
}

fn word(btf: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([btf[at], btf[at + 1], btf[at + 2], btf[at + 3]])
}

fn set_word(btf: &mut [u8], at: usize, value: u32) {
    btf[at..][..4].copy_from_slice(&value.to_le_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: [&str; 3] = ["flow_keys", "sock", "task_union"];

    /// A struct, a pointer to each of `NAMES`, and then their declarations in the given order.
    fn section(order: [usize; 3]) -> Vec<u8> {
        let mut strings = b"\0context\0".to_vec();
        // Its size equals a declaration's id, and must not be taken for one.
        let mut types = vec![1, 4 << 24 | 1, 5, 0, 2, 0];
        for name in 0..NAMES.len() {
            let place = order.iter().position(|&it| it == name).unwrap();
            types.extend([0, 2 << 24, 5 + place as u32]);
        }
        for name in order.map(|index| NAMES[index]) {
            let is_union = u32::from(name.ends_with("union"));
            types.extend([strings.len() as u32, is_union << 31 | FORWARD << 24, 0]);
            strings.extend(name.bytes().chain([0]));
        }
        let length = 4 * types.len() as u32;
        let header = [0x0001_eb9f, 24, 0, length, length, strings.len() as u32];
        let words = header.into_iter().chain(types);
        words.flat_map(u32::to_le_bytes).chain(strings).collect()
    }

    #[test]
    fn every_order_of_declarations_gives_the_same_bytes() {
        for first in 0..3 {
            for step in [1, 2] {
                let order = [first, (first + step) % 3, (first + 2 * step) % 3];
                let mut btf = section(order);
                sort_section(&mut btf).unwrap();
                assert_eq!(btf, section([0, 1, 2]), "{order:?}");
            }
        }
    }

    #[test]
    fn a_name_that_another_type_shares_is_refused() {
        let mut btf = section([2, 1, 0]);
        let last = records(&btf).last().unwrap().at;
        set_word(&mut btf, last, 1);
        let error = sort_section(&mut btf).unwrap_err().to_string();
        assert!(error.contains("not its last strings"), "{error}");
    }
}
