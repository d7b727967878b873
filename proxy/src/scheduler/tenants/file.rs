//! Parses `--tenants-file`. An error names its line, and quotes nothing that could be a key.

use std::{
    collections::{BTreeMap, HashSet},
    num::{NonZeroU32, NonZeroU64},
    ops::{Range, RangeInclusive},
    time::Duration,
};

use serde::Deserialize;
use toml::Spanned;

use crate::util::sha256;

const MAX_TENANTS: usize = 1024;
const MAX_NAME: usize = 64;
const WEIGHTS: RangeInclusive<f64> = 0.001..=1000.0;
const HASH_PREFIX: &str = "sha256:";

/// The SHA-256 of a key.
pub(super) type KeyHash = [u8; 32];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    tenants: BTreeMap<Spanned<String>, TenantSettings>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TenantSettings {
    keys: Vec<Spanned<String>>,
    /// Higher goes first.
    pub priority: i16,
    weight: Option<Spanned<f64>>,
    pub(super) models: Option<HashSet<String>>,
    pub(super) max_concurrent_requests: Option<NonZeroU32>,
    pub(super) max_tokens_per_minute: Option<NonZeroU64>,
    pub max_queued_requests: Option<u32>,
    pub(super) shared_cache: Option<Spanned<String>>,
    ttft_target_ms: Option<NonZeroU32>,
    itl_target_ms: Option<NonZeroU32>,
}

impl TenantSettings {
    pub fn weight(&self) -> f64 {
        self.weight.as_ref().map_or(1.0, |weight| *weight.get_ref())
    }

    pub fn ttft_target(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.ttft_target_ms?.get().into()))
    }

    pub fn itl_target(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.itl_target_ms?.get().into()))
    }
}

pub(crate) struct Entry {
    pub name: String,
    pub keys: Vec<KeyHash>,
    pub settings: TenantSettings,
}

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub(super) struct Mistake {
    line: usize,
    problem: String,
}

pub(super) fn parse(text: &str) -> Result<Vec<Entry>, Mistake> {
    let mistake = |place: Range<usize>, problem: &str| {
        let before = text.bytes().take(place.start);
        Mistake {
            line: 1 + before.filter(|&byte| byte == b'\n').count(),
            problem: problem.to_owned(),
        }
    };
    let file: File = toml::from_str(text).map_err(|error| {
        let problem = without_input(error.message());
        mistake(error.span().unwrap_or(0..0), &problem)
    })?;
    // An editor or a shell empties the file before it writes it.
    if file.tenants.is_empty() {
        return Err(mistake(0..0, "there is no [tenants.NAME] table"));
    }
    let (mut entries, mut seen_keys) = (Vec::new(), HashSet::new());
    for (name, mut settings) in file.tenants {
        if entries.len() == MAX_TENANTS {
            return Err(mistake(name.span(), "there are over 1,024 tenants"));
        }
        for (what, name) in [
            ("a tenant's", Some(&name)),
            ("a shared_cache's", settings.shared_cache.as_ref()),
        ] {
            if let Some(name) = name.filter(|name| !is_name(name.get_ref())) {
                let rule = "name is 1 to 64 letters, digits, dots, hyphens or underscores";
                return Err(mistake(name.span(), &format!("{what} {rule}")));
            }
        }
        if let Some(weight) = &settings.weight
            && !WEIGHTS.contains(weight.get_ref())
        {
            return Err(mistake(weight.span(), "a weight is from 0.001 to 1000"));
        }
        let mut keys = Vec::new();
        for key in std::mem::take(&mut settings.keys) {
            let hash = hash_of(key.get_ref()).map_err(|problem| mistake(key.span(), problem))?;
            if !seen_keys.insert(hash) {
                return Err(mistake(key.span(), "this key is in the file twice"));
            }
            keys.push(hash);
        }
        entries.push(Entry {
            name: name.into_inner(),
            keys,
            settings,
        });
    }
    Ok(entries)
}

/// serde quotes what it found, as in `invalid type: string "a key", expected a sequence`.
fn without_input(message: &str) -> String {
    let Some((found, expected)) = message.rsplit_once(", expected ") else {
        return message.to_owned();
    };
    let kind = found.split([':', '`']).next().unwrap_or_default();
    let expected = match expected {
        "a sequence" => "a list in [brackets]",
        "i16" => "a whole number from -32768 to 32767",
        "u32" => "a whole number",
        "a nonzero u32" | "a nonzero u64" => "a whole number above 0",
        "f64" => "a number",
        "struct TenantSettings" | "a map" => "a table such as [tenants.NAME]",
        other => other,
    };
    format!("{}, expected {expected}", kind.trim_end())
}

fn is_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(is_allowed)
}

fn hash_of(key: &str) -> Result<KeyHash, &'static str> {
    let key = key.trim();
    let prefix = key.get(..HASH_PREFIX.len());
    if prefix.is_some_and(|prefix| prefix.eq_ignore_ascii_case(HASH_PREFIX)) {
        let hash = hex::FromHex::from_hex(&key[HASH_PREFIX.len()..]);
        let hash = hash.map_err(|_| "sha256: must be followed by 64 hex digits")?;
        // An unset variable in a script gives this.
        return (hash != sha256(b""))
            .then_some(hash)
            .ok_or("this is the hash of an empty key");
    }
    if !key.is_empty() && key.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        Ok(sha256(key.as_bytes()))
    } else {
        Err("a key is one or more printable ASCII characters")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must read this. The hash is that of `abc`.
    const VERSION_1: &str = r#"
[tenants.chat]
keys = ["one", "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"]
priority = 10
weight = 3
models = ["sim"]
max_concurrent_requests = 8
max_tokens_per_minute = 100_000
max_queued_requests = 0

[tenants.default]
"#;

    #[test]
    fn version_1_is_read_however_it_was_saved() {
        let from_windows = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
        for text in [VERSION_1, &from_windows] {
            let [chat, default] = &parse(text).unwrap()[..] else {
                panic!("not two tenants");
            };
            assert_eq!((&*chat.name, &*default.name), ("chat", "default"));
            assert_eq!(chat.keys, [sha256(b"one"), sha256(b"abc")]);
            let summary = |Entry { settings, .. }: &Entry| {
                (
                    (settings.priority, settings.weight()),
                    settings.models.as_ref().map(HashSet::len),
                    settings.max_concurrent_requests.map(NonZeroU32::get),
                    settings.max_tokens_per_minute.map(NonZeroU64::get),
                    settings.max_queued_requests,
                )
            };
            assert_eq!(
                summary(chat),
                ((10, 3.0), Some(1), Some(8), Some(100_000), Some(0))
            );
            assert_eq!(summary(default), ((0, 1.0), None, None, None, None));
        }
    }

    #[test]
    fn a_mistake_names_its_line_and_never_quotes_a_key() {
        let empty_hash = format!("keys = ['sha256:{}']", hex::encode(sha256(b"")));
        for (lines, expected) in [
            ("keys = 'secret'", "line 2: invalid type, expected a list"),
            ("keys = [secret]", "line 2: "),
            ("keys = ['secret", "line 2: "),
            ("keys = [\n'a',\n'']", "line 4: a key is one or more"),
            ("keys = ['secret\u{200b}']", "line 2: a key is one or more"),
            ("keys = ['sha256:secret']", "line 2: sha256: must be"),
            (&empty_hash, "line 2: this is the hash of an empty key"),
            (
                "keys = ['secret']\n[tenants.b]\nkeys = ['secret']",
                "line 4: this key is",
            ),
            (
                "secret = 1",
                "line 2: unknown field, expected one of `keys`",
            ),
            (
                "priority = 'secret'",
                "line 2: invalid type, expected a whole",
            ),
            (
                "priority = 40000",
                "line 2: invalid value, expected a whole",
            ),
            ("weight = nan", "line 2: a weight is from"),
            (
                "max_tokens_per_minute = 0",
                "line 2: invalid value, expected a whole",
            ),
            ("[tenants.'b c']", "line 2: a tenant's name"),
            ("shared_cache = ''", "line 2: a shared_cache's name"),
            ("[tenants.a]", "line 2: duplicate key"),
            ("[tenant.b]", "line 2: unknown field, expected `tenants`"),
        ] {
            let mistake = parse(&format!("[tenants.a]\n{lines}\n")).err();
            let message = mistake.expect(lines).to_string();
            assert!(message.starts_with(expected), "{lines}: {message}");
            assert!(!message.contains("secret"), "{message}");
        }
        assert!(parse("# nobody\n").is_err());
    }
}
