//! All that the proxy can see of what two workers must have in common to exchange KV, and the one
//! rule that compares it. What is unknown is no evidence of a difference.

use std::sync::Arc;

use crate::{
    config::{ConnectorName, EngineName, Workers},
    engine::capabilities,
    fleet::{MoriioMode, Weights, WorkerInfo, WorkerSpec},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct KvFormat {
    engine: EngineName,
    transport: Option<Arc<str>>,
    mode: Option<MoriioMode>,
    block_size: Option<u32>,
    cache_type: Option<Arc<str>>,
    /// NIXL checks its peer in a handshake, so there some differences give at worst an error.
    has_handshake: bool,
    release: Option<Arc<str>>,
    tp_size: Option<u16>,
    reads_any_tp: bool,
    /// The present weights, and then those that a trainer has just replaced.
    pub(super) weights: [Option<Weights>; 2],
}

/// Clients see these texts, so they name no address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Difference {
    #[error("prefill and decode run different engines")]
    Engine,
    #[error("prefill moves KV with {0} but decode with {1}")]
    Transport(Arc<str>, Arc<str>),
    #[error("prefill runs {0} but decode runs {1}")]
    Mode(MoriioMode, MoriioMode),
    #[error("prefill and decode have different weights, going by their fingerprints")]
    Weights,
    #[error("the cache type is {0} on prefill but {1} on decode")]
    CacheType(Arc<str>, Arc<str>),
    #[error("the cache type differs, as prefill and decode have different --dtype")]
    Precision,
    #[error("neither of the TP sizes {0} and {1} divides the other")]
    IndivisibleTp(u16, u16),
    #[error(
        "the TP size is {0} on prefill but {1} on decode, which READ needs --allow-unequal-tp for"
    )]
    UnequalTp(u16, u16),
    #[error("the block size is {prefill} on prefill but {decode} on decode")]
    BlockSize {
        prefill: u32,
        decode: u32,
        may_work: bool,
    },
    #[error("the vLLM release is {0} on prefill but {1} on decode")]
    Release(Arc<str>, Arc<str>),
}

impl Difference {
    /// Whether the pair might work, and would at worst give an error. Any other is never made.
    pub fn is_only_a_doubt(&self) -> bool {
        matches!(
            self,
            Self::Release(..) | Self::BlockSize { may_work: true, .. }
        )
    }
}

/// Both values, if they are known and unequal.
fn unequal<T: Clone + PartialEq>(prefill: &Option<T>, decode: &Option<T>) -> Option<(T, T)> {
    let (prefill, decode) = prefill.as_ref().zip(decode.as_ref())?;
    (prefill != decode).then(|| (prefill.clone(), decode.clone()))
}

impl KvFormat {
    pub fn of(spec: &WorkerSpec, info: &WorkerInfo, flags: &Workers) -> Self {
        let cache = info.cache.as_ref();
        let cache_type = cache.and_then(|cache| cache.dtype.clone());
        // An MLA cache is the same on every TP rank, and a few cache types exist only for it.
        let is_mla = (cache_type.as_deref()).is_some_and(|name| name.ends_with("_mla"));
        let has_handshake = capabilities::connector(spec.engine, flags) == ConnectorName::Nixl;
        let compares_releases = has_handshake && flags.assume_vllm_version.is_none();
        Self {
            engine: spec.engine,
            transport: info
                .launch
                .as_ref()
                .and_then(|launch| launch.transport.clone()),
            mode: spec.mode(),
            block_size: cache.and_then(|cache| cache.block_size),
            cache_type: match cache_type.as_deref() {
                Some("fp8_e4m3") => Some("fp8".into()),
                _ => cache_type,
            },
            has_handshake,
            release: info.release.clone().filter(|_| compares_releases),
            tp_size: (spec.moriio.as_ref().map(|moriio| moriio.tp_size))
                .or(info.tp_size.map(u16::from)),
            reads_any_tp: flags.allow_unequal_tp || is_mla,
            weights: [info.weights.clone(), info.earlier_weights.clone()],
        }
    }

    /// `self` is prefill's. What is certain to fail comes before what is in doubt.
    pub fn difference_from(&self, decode: &Self) -> Option<Difference> {
        let tp_sizes = unequal(&self.tp_size, &decode.tp_size);
        if self.engine != decode.engine {
            Some(Difference::Engine)
        } else if let Some((prefill, decode)) = unequal(&self.transport, &decode.transport) {
            Some(Difference::Transport(prefill, decode))
        } else if let Some((prefill, decode)) = unequal(&self.mode, &decode.mode) {
            Some(Difference::Mode(prefill, decode))
        } else if let Some((prefill, decode)) = unequal(&self.cache_type, &decode.cache_type) {
            Some(Difference::CacheType(prefill, decode))
        } else if self.has_weights_of(decode) == Some(false) {
            Some(Difference::Weights)
        } else if self.has_other_precision(decode) {
            Some(Difference::Precision)
        } else if let Some((prefill, decode)) =
            tp_sizes.filter(|&(a, b)| !a.max(b).is_multiple_of(a.min(b)))
        {
            Some(Difference::IndivisibleTp(prefill, decode))
        } else if let Some((prefill, decode)) =
            tp_sizes.filter(|_| self.mode == Some(MoriioMode::Read) && !self.suits_read_by(decode))
        {
            Some(Difference::UnequalTp(prefill, decode))
        } else if let Some((prefill, decode)) = unequal(&self.release, &decode.release) {
            Some(Difference::Release(prefill, decode))
        } else {
            let (prefill, decode) = unequal(&self.block_size, &decode.block_size)?;
            Some(Difference::BlockSize {
                prefill,
                decode,
                may_work: self.has_handshake,
            })
        }
    }

    /// A sidecar asks this by itself, because only prefill's answer shows it that its workers run READ.
    pub fn suits_read_by(&self, decode: &Self) -> bool {
        self.reads_any_tp || unequal(&self.tp_size, &decode.tp_size).is_none()
    }

    /// `None` unless both have a fingerprint.
    pub fn has_weights_of(&self, other: &Self) -> Option<bool> {
        let own = self.weights.iter().flatten();
        let others = || other.weights.iter().flatten();
        own.flat_map(|own| others().map(|other| own.agrees_with(other)))
            .max()
    }

    /// Unless a worker names a cache type, its cache has the model's own.
    fn has_other_precision(&self, other: &Self) -> bool {
        let present = self.weights[0].as_ref().zip(other.weights[0].as_ref());
        self.cache_type.as_deref().is_none_or(|name| name == "auto")
            && present.is_some_and(|(own, other)| !own.has_precision_of(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config::command_line::Config, fleet::worker::state::CacheConfig};

    /// A worker is described by words such as `block=32`, each of which changes the usual one.
    fn format(flags: &str, words: &str) -> KvFormat {
        let word = |name: &str| {
            words
                .split(' ')
                .find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
        };
        let number = |name, usual| word(name).map_or(Some(usual), |text| text.parse::<u16>().ok());
        let flags = Config::for_test(flags).workers;
        let mut spec = WorkerSpec::for_test("w:80", 1, number("tp", 2).unwrap(), 0);
        spec.moriio = spec.moriio.filter(|_| flags.uses_moriio());
        if let Some(moriio) = spec.moriio.as_mut().filter(|_| words.contains("write")) {
            moriio.mode = MoriioMode::Write;
        }
        let weights =
            |seed: u16| Weights::for_test(seed.into(), 0.0, number("places", 4).unwrap().into());
        let info = WorkerInfo {
            cache: Some(CacheConfig {
                block_size: number("block", 16).map(u32::from),
                dtype: Some(word("cache").unwrap_or("auto").into()),
                is_hybrid: false,
                is_consumer: false,
            }),
            release: Some(word("release").unwrap_or("0.35.0").into()),
            weights: number("weights", 1).map(weights),
            earlier_weights: word("earlier").map(|seed| weights(seed.parse().unwrap())),
            ..WorkerInfo::default()
        };
        KvFormat::of(&spec, &info, &flags)
    }

    #[test]
    fn each_difference_is_certain_a_doubt_or_none_according_to_the_connector() {
        const NIXL: &str = "--kv-connector nixl";
        #[rustfmt::skip]
        let table = [
            ("", "", "", "sure"),
            ("", "write", "", "never: prefill runs WRITE"),
            ("", "block=32", "", "never: the block size is 32 on prefill but 16"),
            ("", "block=unknown", "", "sure"),
            ("--kv-connector mooncake", "block=32", "", "never: the block size"),
            (NIXL, "block=32", "", "doubt: the block size"),
            (NIXL, "cache=fp8", "", "never: the cache type is fp8 on prefill but auto"),
            ("", "cache=fp8", "cache=fp8_e4m3", "sure"),
            ("", "places=7", "", "never: the cache type differs"),
            ("", "places=7 cache=fp8", "cache=fp8", "sure"),
            ("", "tp=4", "", "never: the TP size is 4 on prefill but 2"),
            ("--allow-unequal-tp", "tp=4", "", "sure"),
            ("--allow-unequal-tp", "tp=3", "", "never: neither of the TP sizes"),
            ("", "tp=4 cache=fp8_ds_mla", "cache=fp8_ds_mla", "sure"),
            ("", "tp=4 write", "write", "sure"),
            ("", "release=0.36.0", "", "sure"),
            (NIXL, "release=0.35.0+rocm", "", "doubt: the vLLM release is 0.35.0+rocm"),
            ("--kv-connector nixl --assume-vllm-version 0.35", "release=0.36.0", "", "sure"),
            (NIXL, "release=0.36.0 weights=2", "", "never: prefill and decode have different weights"),
            ("", "weights=unknown", "", "sure"),
            ("", "weights=2 earlier=1", "", "sure"),
            ("", "weights=2 earlier=3", "", "never: prefill and decode have different weights"),
        ];
        for (flags, prefill, decode, expected) in table {
            let verdict = match format(flags, prefill).difference_from(&format(flags, decode)) {
                None => "sure".to_owned(),
                Some(difference) if difference.is_only_a_doubt() => format!("doubt: {difference}"),
                Some(difference) => format!("never: {difference}"),
            };
            assert!(
                verdict.starts_with(expected),
                "{flags} {prefill}: {verdict}"
            );
        }
    }
}
