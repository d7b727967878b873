//! Tests cuts and new legs of chats with a parser for tools or reasoning, which the simulator lacks.

use futures_util::FutureExt;
use serde_json::{Value, json};

use super::{cut, new_leg::NewLeg, transcript::Transcript};
use crate::{
    body::{
        StreamSettings,
        Unresumable::{self, *},
    },
    stream::events::Events,
};

/// A token's text, the field that the worker sent it in, and what it sent. With no field, a parser
/// has withheld the token.
type Token = (&'static str, &'static str, &'static str);

const PROMPT: u32 = 0;
const THINK: Token = ("<think>", "", "");
const END_THINK: Token = ("</think>", "", "");

const fn said(text: &'static str) -> Token {
    (text, "content", text)
}

const fn thought(text: &'static str) -> Token {
    (text, "reasoning", text)
}

fn event(mut chunk: Value) -> String {
    chunk["id"] = "first".into();
    format!("data: {chunk}\n\n")
}

/// Tokens have their place, from 1, as their id.
fn events(prompt: &[u32], tokens: &[Token], first_id: usize) -> Vec<String> {
    let role = json!({"prompt_token_ids": prompt, "choices": [{"delta": {"role": "assistant"}}]});
    let chunks = tokens
        .iter()
        .zip(first_id..)
        .map(|(&(_, field, sent), id)| {
            let delta = match field {
                "" => json!({}),
                "tool_calls" => json!({field: [{}]}),
                _ => json!({field: sent}),
            };
            json!({"choices": [{"delta": delta, "token_ids": [id]}]})
        });
    [role].into_iter().chain(chunks).map(event).collect()
}

fn transcript_of(settings: StreamSettings, tokens: &[Token]) -> (Transcript, String) {
    let settings = StreamSettings {
        is_chat: true,
        ..settings
    };
    let (mut transcript, mut out) = (Transcript::new(settings), Vec::new());
    for event in events(&[PROMPT], tokens, 1) {
        transcript.pass(event.as_bytes(), &mut out);
    }
    (transcript, String::from_utf8(out).unwrap())
}

fn detokenizer(tokens: &[Token]) -> impl cut::Detokenize {
    async |ids: &[u32]| {
        let text = |&id: &u32| match id {
            PROMPT => "Hi",
            _ => tokens[id as usize - 1].0,
        };
        Ok(ids.iter().map(text).collect())
    }
}

fn with_tools() -> StreamSettings {
    StreamSettings {
        has_tools: true,
        ..StreamSettings::default()
    }
}

fn with_stop(stop: &str) -> StreamSettings {
    StreamSettings {
        stop: vec![stop.into()],
        lag: stop.len() - 1,
        ..StreamSettings::default()
    }
}

#[test]
fn a_cut_keeps_no_text_that_the_client_lacks_unless_it_can_be_sent() {
    let plain = StreamSettings::default;
    let wants_ids = || StreamSettings {
        wants_ids: true,
        ..plain()
    };
    let lagging = [
        ("One", "content", ""),
        (" two", "content", "One"),
        (" th", "content", " tw"),
    ];
    #[rustfmt::skip]
    let table: [(_, &[Token], _); 12] = [
        (plain(), &[THINK], Ok((0, ""))),
        (plain(), &[THINK, thought("So"), END_THINK], Ok((2, ""))),
        (plain(), &[THINK, thought("So"), (".\n\n", "reasoning", ".")], Ok((3, "\n\n"))),
        (plain(), &[THINK, thought("So"), (".</", "reasoning", ".")], Err(NoSafeCut)),
        (plain(), &[THINK, thought("Yes"), END_THINK, said("Yes")], Ok((4, ""))),
        (with_tools(), &[said("Let"), ("<tool", "", "")], Ok((1, ""))),
        (with_tools(), &[said("Let"), (":<", "content", ":")], Err(NoSafeCut)),
        // The stream leaves special tokens out, and their text must not be made up for.
        (plain(), &[said("A"), ("<|end|>", "content", ""), said("B")], Ok((3, ""))),
        (with_stop("four"), &[("One two", "content", "One "), ("<|end|>", "content", "")], Err(NoSafeCut)),
        (with_stop("three"), &lagging, Ok((2, "o"))),
        (StreamSettings { wants_ids: true, ..with_stop("three") }, &lagging, Err(NoSafeCut)),
        (wants_ids(), &[said("A"), ("\u{fffd}", "content", "")], Err(NoSafeCut)),
    ];
    for (settings, tokens, expected) in table {
        let (transcript, _) = transcript_of(settings, tokens);
        let found = cut::find(&transcript, &[PROMPT], &detokenizer(tokens)).now_or_never();
        let found = found.unwrap().map(|cut| (cut.kept, cut.unsent));
        let expected = expected.map(|(kept, unsent)| (kept, unsent.to_owned()));
        assert_eq!(found, expected, "{tokens:?}");
    }
}

#[test]
fn a_new_leg_is_refused_if_its_parser_reads_the_tokens_otherwise() {
    let answering = [THINK, thought("So"), END_THINK, said("Yes")];
    let silent = [("x", "", ""); 33];
    #[rustfmt::skip]
    let table: [(&[Token], Result<(), Unresumable>); 6] = [
        (&[said(" "), said("it")], Ok(())),
        (&[thought(" it")], Err(Parser)),
        (&[(" it", "content", "it")], Err(Parser)),
        (&[("\n", "", ""), said("it")], Err(Parser)),
        (&[said("\n"), ("[", "tool_calls", "")], Err(Parser)),
        (&silent, Err(Parser)),
    ];
    for (next, expected) in table {
        let (transcript, _) = transcript_of(with_tools(), &answering);
        let (ids, all) = ([PROMPT, 1, 2, 3, 4], [&answering, next].concat());
        let first = Events::new(events(&ids, next, 5).concat());
        let mut leg = NewLeg::default();
        let result = leg.push(&first, &ids, &transcript).and_then(|has_enough| {
            assert!(has_enough, "{next:?}");
            leg.check_text(&ids, &transcript, &detokenizer(&all))
                .now_or_never()
                .unwrap()
        });
        assert_eq!(result, expected, "{next:?}");
    }
}

#[test]
fn a_tool_call_that_has_begun_is_relayed_but_not_resumed() {
    let (transcript, out) =
        transcript_of(with_tools(), &[("<tool>", "", ""), ("f", "tool_calls", "")]);
    assert_eq!(transcript.obstacle, Some(ToolCall));
    let expected = [
        json!({"prompt_token_ids": null, "choices": [{"delta": {"role": "assistant"}}]}),
        json!({"choices": [{"delta": {"tool_calls": [{}]}, "token_ids": null}]}),
    ];
    assert_eq!(out, expected.map(event).concat());
}

#[test]
fn usage_counts_the_reasoning_of_both_legs() {
    let (mut transcript, _) = transcript_of(with_tools(), &[THINK, thought("A"), thought("B")]);
    transcript.begin_leg(3, "", &mut Vec::new());
    for event in events(&[PROMPT, 1, 2, 3], &[thought("C"), END_THINK, said("D")], 4) {
        transcript.pass(event.as_bytes(), &mut Vec::new());
    }
    let usage = |prompt, output, reasoning| {
        let details = json!({"reasoning_tokens": reasoning});
        let usage = json!({"prompt_tokens": prompt, "completion_tokens": output, "completion_tokens_details": details});
        event(json!({"choices": [], "usage": usage}))
    };
    let mut out = Vec::new();
    transcript.pass(usage(4, 3, 0).as_bytes(), &mut out);
    assert_eq!(String::from_utf8(out).unwrap(), usage(1, 6, 3));
}
