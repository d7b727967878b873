//! Makes a worker's error message safe to log. Python exceptions often quote their input, and the
//! log must never hold a prompt or a key.

use std::collections::HashSet;

/// A longer message is cut.
const MAX_LOGGED: usize = 400;
/// A run of this many bytes that the request also has counts as a quote. With shorter runs, a long
/// prompt would match most ordinary words.
const QUOTE_FROM: usize = 8;
/// vLLM's own words for most errors. They quote nothing, whatever they share with a prompt.
const STOCK_MESSAGES: [&str; 2] = [
    "The server had an error while processing your request.",
    "Internal server error",
];

/// Replaces with `*` whatever the message shares with one of the `secrets`. It also replaces all
/// but printable ASCII, since such text is escaped in a JSON body and so could not be matched.
pub(super) fn remove_quotes_of(secrets: &[impl AsRef<[u8]>], message: &str) -> String {
    if STOCK_MESSAGES
        .iter()
        .any(|stock| stock.eq_ignore_ascii_case(message))
    {
        return message.to_owned();
    }
    // A quote that the cut falls into must still be recognised.
    let message = &message.as_bytes()[..message.len().min(MAX_LOGGED + QUOTE_FROM)];
    let runs: HashSet<_> = message.windows(QUOTE_FROM).collect();
    let quoted: HashSet<_> = secrets
        .iter()
        .flat_map(|secret| secret.as_ref().windows(QUOTE_FROM))
        .filter(|run| runs.contains(run))
        .collect();

    let mut redacted = message.to_vec();
    for (start, run) in message.windows(QUOTE_FROM).enumerate() {
        if quoted.contains(run) {
            redacted[start..][..QUOTE_FROM].fill(b'*');
        }
    }
    let printable = |byte| match byte {
        b' '..=b'~' => char::from(byte),
        b'\n' | b'\t' => ' ',
        _ => '*',
    };
    redacted
        .into_iter()
        .take(MAX_LOGGED)
        .map(printable)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_request_does_not_say_is_kept() {
        let secrets = [r#"{"prompt":"my diagnosis \u79d8"}"#, "Bearer sk-123456"];
        for (message, logged) in [
            ("CUDA out of memory", "CUDA out of memory"),
            ("cannot parse <my diagnosis>", "cannot parse <************>"),
            ("bad key=sk-123456!", "bad key=*********!"),
            ("at \u{79d8}\n\x1b[2Jend", "at *** *[2Jend"),
        ] {
            assert_eq!(remove_quotes_of(&secrets, message), logged);
        }
        let stock = STOCK_MESSAGES[0];
        assert_eq!(remove_quotes_of(&["She had an idea"], stock), stock);
        let quoted_at_the_cut = "x".repeat(MAX_LOGGED - 4) + "diagnosis and more";
        let logged = remove_quotes_of(&secrets, &quoted_at_the_cut);
        assert_eq!(logged, "x".repeat(MAX_LOGGED - 4) + "****");
    }
}
