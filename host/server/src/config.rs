//! The host's configuration file.

use heddle_core::{
    Millis,
    units::{SECOND, field},
};
use heddle_sandbox::Limits;

#[derive(Debug, Clone, Copy, serde::Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// The time between TERM and KILL.
    #[serde(deserialize_with = "field::duration")]
    pub grace: Millis,
    #[serde(deserialize_with = "field::duration")]
    pub node_lost_after: Millis,
    pub policy: Limits,
}

impl Default for Config {
    fn default() -> Self {
        let node_lost_after = heddle_core::Settings::default().node_lost_after;
        Self { grace: 10 * SECOND, node_lost_after, policy: Limits::default() }
    }
}
