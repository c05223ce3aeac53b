//! What a policy may consume.

use std::time::Duration;

use heddle_core::{
    Millis,
    units::{MINUTE, SECOND, field},
};

pub const MAX_COMPONENT_BYTES: usize = 64 << 20;

/// The limits grow with the work, so that a large cluster needs no tuning.
pub(crate) const CPU_PER_ITEM: Duration = Duration::from_micros(200);
pub(crate) const MEMORY_PER_ITEM: u64 = 4 << 10;

#[derive(Debug, Clone, Copy, serde::Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Limits {
    /// For one call, host calls included. Each event observed and task started adds an allowance.
    #[serde(deserialize_with = "field::duration")]
    pub cpu_time: Millis,
    /// Bytes. Each stage, running task and node adds an allowance.
    #[serde(deserialize_with = "field::bytes")]
    pub memory: u64,
    /// Bytes that it may print in a minute.
    #[serde(deserialize_with = "field::bytes")]
    pub output: u64,
    /// How long work that fits may stay unplaced with no explanation.
    #[serde(deserialize_with = "field::duration")]
    pub stall: Millis,
}

impl Default for Limits {
    fn default() -> Self {
        Self { cpu_time: SECOND, memory: 256 << 20, output: 64 << 10, stall: MINUTE / 2 }
    }
}
