//! Encodes and decodes what daemons send each other. `docs/reference/formats.md` gives the layout.
//!
//! Daemons of different releases exchange hints during a roll-out. A reader skips a kind of hint
//! that it does not know, and any bytes after the fields that it knows, so both may be added to
//! version 1. Any other change needs a new [`VERSION`], as does a change in how prompts are hashed.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, TryGetError};

use crate::{
    cluster::settings::{MAX_EDIT, SettingEdit},
    routing::{
        MAX_BLOCKS, RoutingChange, SessionUse,
        estimates::{PrefillSample, PromptSize},
    },
    scheduler::{ClaimReport, LaneReport, MAX_CLAIMS, SpentTotals, TenantReport},
    util::saturate,
};

const MAGIC: &[u8] = b"pdproxy-hints";
const VERSION: u8 = 1;
pub(super) const MAX_GREETING: u64 = 1024;
pub(super) const MAX_BATCH: usize = 64 << 10;
/// No hint that this release writes is longer.
const MAX_HINT: usize = 3 + MAX_EDIT;
const _: () = assert!(40 + 8 * MAX_BLOCKS <= MAX_HINT);

const LOAD: u8 = 1;
const PLACED: u8 = 2;
const RETRACTED: u8 = 3;
const CLEARED: u8 = 4;
const SESSION_USED: u8 = 5;
const SESSION_FINISHED: u8 = 6;
const SETTING: u8 = 7;
const TENANT: u8 = 8;
const LANE: u8 = 9;
const ARRIVED: u8 = 10;
const PREFILLED: u8 = 11;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Hint {
    /// All that the sender now has on a slot. It replaces the sender's earlier figures.
    Load {
        slot: u64,
        work: u32,
        legs: u16,
        backlog: u32,
    },
    Routing(RoutingChange),
    Setting(SettingEdit),
    Tenant(TenantReport),
    Lane(LaneReport),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub(super) enum FormatError {
    #[error("it sends version {0} of the hints, and this release reads version {VERSION}")]
    Version(u8),
    #[error("it sent something other than hints")]
    Invalid,
}

impl From<TryGetError> for FormatError {
    fn from(_: TryGetError) -> Self {
        Self::Invalid
    }
}

/// The first message in each direction. `process` is a random number that identifies the sender.
/// `proof` is empty without a key: see `signature.rs`.
pub(super) fn greeting(process: u64, proof: &[u8]) -> Vec<u8> {
    [MAGIC, &[VERSION], &process.to_be_bytes(), proof].concat()
}

pub(super) fn read_greeting(message: &[u8]) -> Result<(u64, &[u8]), FormatError> {
    let mut rest = message.strip_prefix(MAGIC).ok_or(FormatError::Invalid)?;
    match rest.try_get_u8()? {
        VERSION => Ok((rest.try_get_u64()?, rest)),
        other => Err(FormatError::Version(other)),
    }
}

/// One message. An empty one shows that its sender is alive.
#[derive(Clone, Default)]
pub(super) struct Batch {
    pub bytes: Bytes,
    pub hints: u64,
}

/// Packs the hints into as few batches as hold them, and at least one.
pub(super) fn encode(hints: impl IntoIterator<Item = Hint>) -> Vec<Batch> {
    let (mut hints, mut batches) = (hints.into_iter().peekable(), Vec::new());
    while batches.is_empty() || hints.peek().is_some() {
        let (mut bytes, mut count) = (Vec::new(), 0);
        while let Some(hint) = hints.next_if(|_| bytes.len() + MAX_HINT <= MAX_BATCH) {
            put_hint(&mut bytes, &hint);
            count += 1;
        }
        batches.push(Batch {
            bytes: bytes.into(),
            hints: count,
        });
    }
    batches
}

fn put_hint(bytes: &mut Vec<u8>, hint: &Hint) {
    let start = bytes.len();
    bytes.put_bytes(0, 3);
    bytes[start] = put_fields(bytes, hint);
    let length = (bytes.len() - start - 3) as u16;
    bytes[start + 1..start + 3].copy_from_slice(&length.to_be_bytes());
}

/// Returns the hint's kind.
fn put_fields(bytes: &mut Vec<u8>, hint: &Hint) -> u8 {
    match hint {
        Hint::Load {
            slot,
            work,
            legs,
            backlog,
        } => {
            bytes.put_u64(*slot);
            bytes.put_u32(*work);
            bytes.put_u16(*legs);
            bytes.put_u32(*backlog);
            LOAD
        }
        Hint::Tenant(report) => {
            bytes.put_u64(report.tenant);
            bytes.put_u32(report.requests);
            bytes.put_i64(report.spent_tokens);
            if let Some(totals) = report.totals {
                bytes.put_i64(totals.spent);
                bytes.put_u64(totals.owed);
            }
            TENANT
        }
        Hint::Lane(report) => {
            bytes.put_u64(report.pool);
            bytes.put_u64(report.tenant);
            bytes.put_i16(report.priority);
            bytes.put_u32(report.waiting);
            bytes.put_u32(report.waited_micros);
            bytes.put_u64(report.start);
            bytes.put_u64(report.advance);
            bytes.put_u64(report.clock);
            bytes.put_u64(report.cold_tokens);
            bytes.put_u8(report.claims.len() as u8);
            for claim in &report.claims {
                bytes.put_u64(claim.slot);
                bytes.put_u32(claim.work);
                bytes.put_i64(claim.due_in_micros);
                bytes.put_u8(claim.is_cold.into());
            }
            LANE
        }
        Hint::Routing(RoutingChange::Placed {
            id,
            slot,
            new_tokens,
            prefixes,
            tokens,
        }) => {
            bytes.put_u64(*id);
            bytes.put_u64(*slot);
            bytes.put_u32(*new_tokens);
            bytes.put_u16(prefixes.len() as u16);
            prefixes.iter().for_each(|&prefix| bytes.put_u64(prefix));
            bytes.put_u32(*tokens);
            PLACED
        }
        Hint::Routing(RoutingChange::Retracted { id }) => {
            bytes.put_u64(*id);
            RETRACTED
        }
        Hint::Routing(RoutingChange::Cleared { slot }) => {
            bytes.put_u64(*slot);
            CLEARED
        }
        Hint::Routing(RoutingChange::SessionUsed(used)) => {
            bytes.put_u64(used.session);
            bytes.put_u64(used.model);
            bytes.put_u64(used.slot);
            bytes.put_u32(used.moves);
            bytes.put_u32(used.idle_ms);
            SESSION_USED
        }
        Hint::Routing(RoutingChange::SessionFinished { session }) => {
            bytes.put_u64(*session);
            SESSION_FINISHED
        }
        Hint::Routing(RoutingChange::Arrived {
            family,
            tokens,
            repeated,
        }) => {
            bytes.put_u64(*family);
            bytes.put_u32(*tokens);
            bytes.put_u8(repeated.len() as u8);
            for &(tokens, gap) in repeated {
                bytes.put_u32(tokens);
                bytes.put_u32(gap);
            }
            ARRIVED
        }
        Hint::Routing(RoutingChange::Prefilled { slot, sample }) => {
            bytes.put_u64(*slot);
            for count in [
                sample.size.tokens,
                sample.size.cached,
                sample.ahead,
                sample.counted,
            ] {
                bytes.put_u32(saturate(count));
            }
            bytes.put_u32(saturate(sample.took.as_micros()));
            PREFILLED
        }
        Hint::Setting(edit) => {
            bytes.extend(serde_json::to_vec(edit).unwrap_or_default());
            SETTING
        }
    }
}

pub(super) fn decode(mut batch: &[u8]) -> Result<Vec<Hint>, FormatError> {
    let mut hints = Vec::new();
    while !batch.is_empty() {
        let (kind, length) = (batch.try_get_u8()?, batch.try_get_u16()?);
        let fields = batch.split_off(..usize::from(length));
        hints.extend(read_fields(kind, fields.ok_or(FormatError::Invalid)?)?);
    }
    Ok(hints)
}

/// Returns `None` for a kind that a later release has added.
fn read_fields(kind: u8, mut fields: &[u8]) -> Result<Option<Hint>, FormatError> {
    Ok(Some(match kind {
        LOAD => Hint::Load {
            slot: fields.try_get_u64()?,
            work: fields.try_get_u32()?,
            legs: fields.try_get_u16()?,
            backlog: fields.try_get_u32()?,
        },
        TENANT => Hint::Tenant(TenantReport {
            tenant: fields.try_get_u64()?,
            requests: fields.try_get_u32()?,
            spent_tokens: fields.try_get_i64()?,
            totals: (fields.try_get_i64().ok().zip(fields.try_get_u64().ok()))
                .map(|(spent, owed)| SpentTotals { spent, owed }),
        }),
        LANE => Hint::Lane(LaneReport {
            pool: fields.try_get_u64()?,
            tenant: fields.try_get_u64()?,
            priority: fields.try_get_i16()?,
            waiting: fields.try_get_u32()?,
            waited_micros: fields.try_get_u32()?,
            start: fields.try_get_u64()?,
            advance: fields.try_get_u64()?,
            clock: fields.try_get_u64()?,
            cold_tokens: fields.try_get_u64().unwrap_or(0),
            claims: (0..usize::from(fields.try_get_u8().unwrap_or(0)).min(MAX_CLAIMS))
                .map(|_| read_claim(&mut fields))
                .collect::<Result<_, _>>()?,
        }),
        SETTING => {
            let edit = SettingEdit::read(&mut serde_json::Deserializer::from_slice(fields));
            return Ok(edit.map(Hint::Setting));
        }
        PLACED => Hint::Routing(RoutingChange::Placed {
            id: fields.try_get_u64()?,
            slot: fields.try_get_u64()?,
            new_tokens: fields.try_get_u32()?,
            prefixes: match usize::from(fields.try_get_u16()?) {
                count @ ..=MAX_BLOCKS => (0..count)
                    .map(|_| fields.try_get_u64())
                    .collect::<Result<_, _>>()?,
                _ => return Err(FormatError::Invalid),
            },
            tokens: fields.try_get_u32().unwrap_or(0),
        }),
        RETRACTED => Hint::Routing(RoutingChange::Retracted {
            id: fields.try_get_u64()?,
        }),
        CLEARED => Hint::Routing(RoutingChange::Cleared {
            slot: fields.try_get_u64()?,
        }),
        SESSION_USED => Hint::Routing(RoutingChange::SessionUsed(SessionUse {
            session: fields.try_get_u64()?,
            model: fields.try_get_u64()?,
            slot: fields.try_get_u64()?,
            moves: fields.try_get_u32()?,
            idle_ms: fields.try_get_u32()?,
        })),
        SESSION_FINISHED => Hint::Routing(RoutingChange::SessionFinished {
            session: fields.try_get_u64()?,
        }),
        ARRIVED => Hint::Routing(RoutingChange::Arrived {
            family: fields.try_get_u64()?,
            tokens: fields.try_get_u32()?,
            repeated: (0..fields.try_get_u8()?)
                .map(|_| Ok((fields.try_get_u32()?, fields.try_get_u32()?)))
                .collect::<Result<_, TryGetError>>()?,
        }),
        PREFILLED => Hint::Routing(RoutingChange::Prefilled {
            slot: fields.try_get_u64()?,
            sample: PrefillSample {
                size: PromptSize {
                    tokens: fields.try_get_u32()?.into(),
                    cached: fields.try_get_u32()?.into(),
                },
                ahead: fields.try_get_u32()?.into(),
                counted: fields.try_get_u32()?.into(),
                took: Duration::from_micros(fields.try_get_u32()?.into()),
            },
        }),
        _ => return Ok(None),
    }))
}

fn read_claim(fields: &mut &[u8]) -> Result<ClaimReport, TryGetError> {
    Ok(ClaimReport {
        slot: fields.try_get_u64()?,
        work: fields.try_get_u32()?,
        due_in_micros: fields.try_get_i64()?,
        is_cold: fields.try_get_u8()? != 0,
    })
}

/// Panics unless the bytes are refused, or give hints that survive being sent on.
#[cfg(any(test, fuzzing))]
pub(crate) fn check_any_bytes(bytes: &[u8]) {
    let _ = read_greeting(bytes);
    let Ok(hints) = decode(bytes) else { return };
    let batches = encode(hints.clone());
    assert!(batches.iter().all(|batch| batch.bytes.len() <= MAX_BATCH));
    let again = batches
        .iter()
        .flat_map(|batch| decode(&batch.bytes).unwrap());
    assert_eq!(again.collect::<Vec<_>>(), hints);
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// Every later release must read this.
    const VERSION_1: &str = "
        02 0026 0000000000000007 00000000000000a1 00000400 0002 00000000000000f1 00000000000000f2
        03 0008 0000000000000007
        04 0008 00000000000000a1
        05 0020 0000000000000005 0000000000000006 00000000000000a1 00000001 000003e8
        06 0008 0000000000000005
        01 0012 00000000000000a1 00000440 0002 000003c0
        08 0014 00000000000000b1 00000003 fffffffffffffff6
        08 0024 00000000000000b1 00000003 fffffffffffffff6 0000000000000100 0000000000000020
        09 0032 00000000000000c1 00000000000000b1 ffff 00000004 000003e8
                0000000000000800 0000000000000200 0000000000000400";
    /// And this, with what the scheduler adds to version 1.
    const FOR_SCHEDULING: &str = "
        02 0022 0000000000000007 00000000000000a1 00000400 0001 00000000000000f1 00000500
        09 0050 00000000000000c1 00000000000000b1 ffff 00000004 000003e8
                0000000000000800 0000000000000200 0000000000000400 0000000000001000
                01 00000000000000a1 00000300 fffffffffffffff6 01
        0a 0015 00000000000000d1 00000500 01 00000400 000003e8
        0b 001c 00000000000000a1 00000500 00000400 00000040 00000600 000003e8";

    fn from_hex(text: &str) -> Vec<u8> {
        hex::decode(text.split_whitespace().collect::<String>()).unwrap()
    }

    fn placed(prefixes: Vec<u64>, tokens: u32) -> RoutingChange {
        RoutingChange::Placed {
            id: 7,
            slot: 0xa1,
            new_tokens: 1024,
            prefixes,
            tokens,
        }
    }

    fn lane(cold_tokens: u64, claims: Vec<ClaimReport>) -> Hint {
        Hint::Lane(LaneReport {
            pool: 0xc1,
            tenant: 0xb1,
            priority: -1,
            waiting: 4,
            waited_micros: 1000,
            start: 2048,
            advance: 512,
            clock: 1024,
            cold_tokens,
            claims,
        })
    }

    #[test]
    fn version_1_is_read_and_written_alike() {
        let (slot, session) = (0xa1, 5);
        let changes = [
            placed(vec![0xf1, 0xf2], 0),
            RoutingChange::Retracted { id: 7 },
            RoutingChange::Cleared { slot },
            RoutingChange::SessionUsed(SessionUse {
                session,
                model: 6,
                slot,
                moves: 1,
                idle_ms: 1000,
            }),
            RoutingChange::SessionFinished { session },
        ];
        let tenant = |totals| {
            Hint::Tenant(TenantReport {
                tenant: 0xb1,
                requests: 3,
                spent_tokens: -10,
                totals,
            })
        };
        let mut hints = Vec::from(changes.map(Hint::Routing));
        hints.extend([
            Hint::Load {
                slot,
                work: 1088,
                legs: 2,
                backlog: 960,
            },
            tenant(None),
            tenant(Some(SpentTotals {
                spent: 256,
                owed: 32,
            })),
            lane(0, Vec::new()),
        ]);
        assert_eq!(decode(&from_hex(VERSION_1)).unwrap(), hints);
        // The first hint and the last are always written with their optional fields.
        let (stored, written) = (
            from_hex(VERSION_1),
            encode(hints[1..hints.len() - 1].to_vec()),
        );
        assert_eq!(written[0].bytes, stored[3 + 0x26..stored.len() - 3 - 0x32]);

        let claim = ClaimReport {
            slot,
            work: 768,
            due_in_micros: -10,
            is_cold: true,
        };
        let hints = [
            Hint::Routing(placed(vec![0xf1], 1280)),
            lane(4096, vec![claim]),
            Hint::Routing(RoutingChange::Arrived {
                family: 0xd1,
                tokens: 1280,
                repeated: vec![(1024, 1000)],
            }),
            Hint::Routing(RoutingChange::Prefilled {
                slot,
                sample: PrefillSample {
                    size: PromptSize {
                        tokens: 1280,
                        cached: 1024,
                    },
                    ahead: 64,
                    counted: 1536,
                    took: Duration::from_millis(1),
                },
            }),
        ];
        assert_eq!(decode(&from_hex(FOR_SCHEDULING)).unwrap(), hints);
        assert_eq!(encode(hints)[0].bytes, from_hex(FOR_SCHEDULING));

        let first_message = b"pdproxy-hints\x01\0\0\0\0\0\0\0\x09";
        assert_eq!(greeting(9, &[]), first_message);
        assert_eq!(read_greeting(first_message), Ok((9, &[][..])));
    }

    #[test]
    fn a_later_release_may_add_kinds_and_fields_but_not_change_the_version() {
        let hints = decode(&from_hex("63 0002 ffff  03 000a 0000000000000007 ffff"));
        assert_eq!(
            hints.unwrap(),
            [Hint::Routing(RoutingChange::Retracted { id: 7 })]
        );
        assert_eq!(read_greeting(&greeting(9, &[1])), Ok((9, &[1][..])));
        assert_eq!(
            read_greeting(b"pdproxy-hints\x02"),
            Err(FormatError::Version(2))
        );
    }

    #[test]
    fn a_setting_is_a_hint_in_json() {
        let json = br#"{"version":5,"setting":{"group_weights":{"v2":5.0}}}"#;
        let stored = [&[7, 0, json.len() as u8], &json[..]].concat();
        let hints = decode(&stored).unwrap();
        assert!(matches!(hints[..], [Hint::Setting(_)]));
        assert_eq!(encode(hints)[0].bytes, stored);
    }

    #[test]
    fn batches_and_hints_are_bounded() {
        let longest = Hint::Routing(placed(vec![1; MAX_BLOCKS], 0));
        let batches = encode(vec![longest; 100]);
        assert_eq!(batches.iter().map(|batch| batch.hints).sum::<u64>(), 100);
        assert!(batches.iter().all(|batch| batch.bytes.len() <= MAX_BATCH));
        assert!(batches.iter().all(|batch| decode(&batch.bytes).is_ok()));

        let too_long = encode([Hint::Routing(placed(vec![1; MAX_BLOCKS + 1], 0))]);
        assert!(decode(&too_long[0].bytes).is_err());
        assert!(decode(&from_hex("03 0008 00")).is_err());
        assert!(decode(&from_hex("03 0001 00")).is_err());
    }

    proptest! {
        #![proptest_config(crate::util::testing::seeded(256))]

        #[test]
        fn damaged_batches_are_harmless(damage in vec(any::<(prop::sample::Index, u8)>(), 0..4)) {
            let mut bytes = [VERSION_1, FOR_SCHEDULING].map(from_hex).concat(); for (index, byte) in damage {
                *index.get_mut(&mut bytes) = byte;
            }
            check_any_bytes(&bytes);
        }
    }
}
