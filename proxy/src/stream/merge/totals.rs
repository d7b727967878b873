//! What the answers to a list's prompts have in common once they are merged: one `usage`, and one
//! numbering of their choices.

use serde_json::{Value, value::RawValue};

use crate::stream::{chunk::Choice, edits::Edits};

/// Adds each count in `usage` to the same count in `total`. A prompt counts once, however many choices it has.
pub(super) fn add_usage(total: &mut Value, usage: Option<&RawValue>, repeats_prompt: bool) {
    let Some(Ok(Value::Object(mut usage))) = usage.map(|usage| usage.get().parse()) else {
        return;
    };
    if repeats_prompt {
        usage.retain(|name, _| !name.starts_with("prompt_tokens"));
        let output = usage.get("completion_tokens").cloned();
        usage.insert("total_tokens".into(), output.unwrap_or_default());
    }
    add(total, usage.into());
}

fn add(total: &mut Value, more: Value) {
    match (total, more) {
        (Value::Object(total), Value::Object(more)) => {
            for (name, value) in more {
                add(total.entry(name).or_insert(Value::Null), value);
            }
        }
        (total @ Value::Null, more) => *total = more,
        (total, more) => {
            if let Some((count, more)) = total.as_u64().zip(more.as_u64()) {
                *total = count.saturating_add(more).into();
            }
        }
    }
}

/// vLLM numbers the choices of all prompts in one run. `first` is the number of this prompt's first.
pub(super) fn renumber(choice: &Choice<'_>, first: usize, edits: &mut Edits<'_>) {
    let own = choice.index.and_then(|index| index.get().parse().ok());
    let number = first.saturating_add(own.unwrap_or(0));
    edits.replace(choice.index, number.to_string());
}
