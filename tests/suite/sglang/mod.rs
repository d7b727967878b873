//! SGLang's workers, alone and beside vLLM's.

mod failures;
mod fleet;
mod launch_lines;
mod mixed;
mod requests;
mod sharing;
