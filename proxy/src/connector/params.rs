//! Reads the `kv_transfer_params` in a prefill worker's answer, which tell decode where the KV is.

use std::{
    fmt::{Display, Write},
    ops::Range,
};

use bytes::Bytes;

use crate::{
    body::{RawMember, inner_members},
    config::MAX_PARALLEL_SIZE,
    error::Fault,
    fleet::Slot,
};

const NOT_JSON: Fault = Fault::Unusable("an answer that is not the expected JSON");
const TOO_MANY: Fault = Fault::Unusable("transfer params with more than 1,024 members");
/// Most params fit in this many members and bytes, so that each list takes one allocation.
const USUAL_MEMBERS: usize = 16;
const USUAL_LENGTH: usize = 512;
/// Bounds the list of members, which takes more memory than their text. vLLM sends about a dozen.
const MAX_MEMBERS: usize = 1024;

/// The params as the worker wrote them.
#[derive(Default)]
pub(crate) struct PrefillParams {
    text: String,
    members: Vec<RawMember>,
    /// The ids of the prompt that they stand for, if decode is to be given them.
    pub prompt_ids: Option<Bytes>,
    /// The whole answer, if its token may be sent to the client.
    pub answer: Option<Bytes>,
}

impl PrefillParams {
    pub(crate) fn find(answer: &[u8]) -> Result<Option<Self>, Fault> {
        let mut members = Vec::with_capacity(USUAL_MEMBERS);
        let found = inner_members(
            answer,
            br#""kv_transfer_params""#,
            &mut members,
            MAX_MEMBERS + 1,
        );
        let text = match found.map_err(|_| NOT_JSON)?.map(|value| &answer[value]) {
            None | Some(b"null") => return Ok(None),
            Some(object @ [b'{', ..]) => str::from_utf8(object).map_err(|_| NOT_JSON)?,
            Some(_) => return Err(NOT_JSON),
        };
        if members.len() > MAX_MEMBERS {
            return Err(TOO_MANY);
        }
        let text = text.to_owned();
        Ok((!members.is_empty()).then_some(Self {
            text,
            members,
            prompt_ids: None,
            answer: None,
        }))
    }

    /// `None` if there are no params.
    pub(crate) fn as_json(&self) -> Option<&str> {
        (!self.members.is_empty()).then_some(&self.text)
    }

    /// Each member's name and raw value.
    pub(crate) fn members(&self) -> impl Iterator<Item = (&str, &str)> {
        let text = |place: &Range<usize>| &self.text[place.clone()];
        (self.members.iter()).map(move |member| (text(&member.name), text(&member.value)))
    }

    /// A member's raw value, unless it is absent or null. Of a repeated member the last counts.
    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        // Most names differ in length, which costs less to see than their text.
        let is_it =
            |name: &Range<usize>| name.len() == key.len() && self.text[name.clone()] == *key;
        let member = self.members.iter().rfind(|member| is_it(&member.name))?;
        let value = &self.text[member.value.clone()];
        (value != "null").then_some(value)
    }

    /// The params as JSON, with these raw values in the place of any that they had.
    pub(crate) fn with(&self, changes: &[(&str, &dyn Display)]) -> String {
        let mut json = String::with_capacity(self.text.len() + USUAL_LENGTH / 2);
        let is_kept = |&(name, _): &(&str, _)| changes.iter().all(|&(other, _)| other != name);
        json.push('{');
        for (name, value) in self.members().filter(is_kept) {
            json.extend(["\"", name, "\":", value, ","]);
        }
        for (name, value) in changes {
            let _ = write!(json, "\"{name}\":{value},");
        }
        json.truncate(json.trim_end_matches(',').len());
        json + "}"
    }

    /// How many of the prompt's tokens prefill found in its cache. Releases before 0.31 do not say.
    pub fn cached_tokens(&self) -> Option<u64> {
        self.get("remote_prefill_cached_tokens")?.parse().ok()
    }

    /// How many tokens NIXL's prefill has computed. For some models it leaves the prompt's end to decode.
    pub fn computed_tokens(&self) -> Option<u64> {
        self.get("remote_num_tokens")?.parse().ok()
    }

    /// Whether decode can be given them with a longer prompt. NIXL's must then be for a pull, and say their length.
    pub fn lets_decode_add_tokens(&self) -> bool {
        let is_pull = self.get("transfer_mode") == Some("\"pull\"");
        (is_pull && self.computed_tokens().is_some()) || self.get("remote_notify_port").is_some()
    }

    /// Whether they are NIXL's for a pull, from an engine that a rank header can choose.
    pub fn is_pull_from(&self, slot: &Slot) -> bool {
        self.get("transfer_mode") == Some("\"pull\"") && !self.is_from_unpinned_rank(slot)
    }

    /// vLLM puts `_dp` in the engine ids of a DP worker. If we send it no rank header, the next
    /// request may run on another of its engines.
    pub(crate) fn is_from_unpinned_rank(&self, slot: &Slot) -> bool {
        slot.worker().spec.dp_size == 1
            && (self.get("remote_engine_id")).is_none_or(|id| id.contains("_dp"))
    }

    /// The notify port of each TP rank of the DP rank that answered, if it runs MoRI-IO.
    pub(crate) fn notify_ports(&self) -> Option<Range<u32>> {
        // Ports keep the type that they were configured with, which may be a string.
        let number = |name| self.get(name)?.trim_matches('"').parse::<u16>().ok();
        let size = |name| number(name).filter(|size| (1..=MAX_PARALLEL_SIZE).contains(size));
        let base = u32::from(number("remote_notify_port")?);
        let per_node = size("remote_dp_size_local").or(size("remote_dp_size"));
        let rank = number("remote_dp_rank").unwrap_or(0) % per_node.unwrap_or(1);
        let tp_size = u32::from(size("tp_size").unwrap_or(1));
        let first = base + u32::from(rank) * tp_size;
        Some(first..first + tp_size)
    }

    /// If the params name no blocks, decode reads nothing but still takes the prompt as computed.
    pub(crate) fn names_blocks(&self) -> bool {
        let has_block = |list: &str| list.contains(|c: char| c.is_ascii_digit());
        self.get("remote_engine_id").is_some()
            && self.get("remote_block_ids").is_some_and(has_block)
    }
}

pub(crate) fn to_json(params: &impl serde::Serialize) -> String {
    let mut json = Vec::with_capacity(USUAL_LENGTH);
    serde_json::to_writer(&mut json, params).expect("params have only string keys");
    String::from_utf8(json).expect("JSON is UTF-8")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(params: &str) -> Result<Option<PrefillParams>, Fault> {
        let inner = r#"{"kv_transfer_params":{"inner":1}}"#;
        let answer = format!(r#"{{"kv_transfer_params": {params}, "a":{inner}}}"#);
        PrefillParams::find(answer.as_bytes())
    }

    #[test]
    fn values_pass_on_as_they_were_written_unless_they_are_replaced() {
        let text = r#"{ "a": 0.70, "b":null, "c":[1, {"b":"é,"}], "b": 1e3 }"#;
        let params = find(text).unwrap().unwrap();
        assert_eq!(params.as_json(), Some(text));
        assert_eq!(params.get("b"), Some("1e3"));
        assert_eq!(
            params.with(&[("b", &2), ("d", &"null")]),
            r#"{"a":0.70,"c":[1, {"b":"é,"}],"b":2,"d":null}"#
        );
    }

    #[test]
    fn empty_params_are_none_and_anything_but_a_small_object_is_a_fault() {
        for params in ["null", "{}", "{ }"] {
            assert!(find(params).unwrap().is_none(), "{params}");
        }
        let members = |count| format!("{{{}}}", vec![r#""a":1"#; count].join(","));
        assert!(find(&members(MAX_MEMBERS)).is_ok());
        assert_eq!(find(&members(MAX_MEMBERS + 1)).err(), Some(TOO_MANY));
        for params in ["[]", "3", r#"{"a":}"#, "{"] {
            assert_eq!(find(params).err(), Some(NOT_JSON), "{params}");
        }
        let not_utf8 = PrefillParams::find(b"{\"kv_transfer_params\":{\"a\":\"\xff\"}}");
        assert!(not_utf8.is_err());
    }
}
