//! What an engine's work costs, in seconds. None of it was measured on a GPU.

use std::time::Duration;

use clap::ValueEnum;

#[derive(Clone, Copy, ValueEnum)]
pub enum Hardware {
    /// Prefill computes 10,000 tokens a second at any context, and decode is unlimited at 25 ms a token
    Ideal,
    /// Worked out for a dense model of 70 billion parameters in FP8, on four H100s
    H100,
}

#[derive(Clone, Copy)]
pub struct Model {
    /// Every step reads the weights.
    pub step: f64,
    /// A prompt's token, and each token before it that it attends to.
    pub token: f64,
    pub pair: f64,
    /// A sequence that decodes, and each token of its context, whose KV the step reads.
    pub sequence: f64,
    pub context: f64,
    /// Moving one token's KV from prefill.
    pub transfer: f64,
    /// `--max-num-batched-tokens` and `--max-num-seqs`.
    pub budget: u64,
    pub max_sequences: usize,
    pub kv_tokens: u64,
    pub caches_prefixes: bool,
}

impl Hardware {
    /// Prefill's and decode's.
    pub fn models(self) -> [Model; 2] {
        match self {
            Self::Ideal => {
                let prefill = Model {
                    step: 0.0,
                    token: 1e-4,
                    pair: 0.0,
                    sequence: 0.0,
                    context: 0.0,
                    transfer: 0.0,
                    budget: 8192,
                    max_sequences: 256,
                    kv_tokens: 1_000_000,
                    caches_prefixes: true,
                };
                let decode = Model {
                    step: 0.025,
                    max_sequences: usize::MAX,
                    kv_tokens: u32::MAX.into(),
                    caches_prefixes: false,
                    ..prefill
                };
                [prefill, decode]
            }
            Self::H100 => {
                // The GPUs are taken to reach 45% of their peak arithmetic, 70% of their memory's speed and half of their NICs'.
                let (flops, bytes_per_second, network) =
                    (4.0 * 1979e12 * 0.45, 4.0 * 3.35e12 * 0.7, 4.0 * 50e9 * 0.5);
                // 80 layers, 8,192 wide, with 8 KV heads of 128.
                let (parameters, kv_bytes) = (70e9, 80.0 * 2.0 * 8.0 * 128.0);
                let model = Model {
                    step: parameters / bytes_per_second,
                    token: 2.0 * parameters / flops,
                    pair: 4.0 * 80.0 * 8192.0 / flops,
                    sequence: 2.0 * parameters / flops,
                    context: kv_bytes / bytes_per_second,
                    transfer: kv_bytes / network,
                    budget: 8192,
                    max_sequences: 256,
                    kv_tokens: ((0.9 * 320e9 - parameters) / kv_bytes) as u64,
                    caches_prefixes: true,
                };
                [model; 2]
            }
        }
    }
}

impl Model {
    pub fn faster(mut self, factor: f64) -> Self {
        for cost in [
            &mut self.step,
            &mut self.token,
            &mut self.pair,
            &mut self.sequence,
            &mut self.context,
            &mut self.transfer,
        ] {
            *cost /= factor;
        }
        self
    }

    pub fn token_time(&self) -> Duration {
        Duration::from_secs_f64(self.token)
    }
}
