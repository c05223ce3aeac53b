//! The host's configuration file.

use heddle_core::{
    Millis, QueueFile, QueueTable, RuleTable,
    units::{DAY, MINUTE, SECOND, field},
};
use heddle_sandbox::Limits;

use crate::{access::RequestLimits, net::WebConfig};

#[derive(Debug, Clone, serde::Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// The time between TERM and KILL.
    #[serde(deserialize_with = "field::duration")]
    pub grace: Millis,
    #[serde(deserialize_with = "field::duration")]
    pub node_lost_after: Millis,
    #[serde(deserialize_with = "field::duration")]
    pub node_silent_after: Millis,
    #[serde(deserialize_with = "field::duration")]
    pub keep_history: Millis,
    #[serde(deserialize_with = "field::duration")]
    pub master_silent_after: Millis,
    #[serde(deserialize_with = "field::duration")]
    pub grant_expires_after: Millis,
    #[serde(deserialize_with = "field::duration")]
    pub client_silent_after: Millis,
    #[serde(deserialize_with = "field::duration")]
    pub retry_within: Millis,
    /// The first and last that gangs are given.
    pub gang_ports: [u16; 2],
    /// Besides root and the host's own user, on its machine.
    pub admins: Vec<String>,
    pub admin_groups: Vec<String>,
    pub requests: RequestLimits,
    pub policy: Limits,
    pub web: WebConfig,
    queue: Vec<QueueTable>,
    rule: Vec<RuleTable>,
}

impl Default for Config {
    fn default() -> Self {
        let heddle_core::Settings { node_lost_after, grace } = Default::default();
        Self {
            grace,
            node_lost_after,
            node_silent_after: 40 * SECOND,
            keep_history: 365 * DAY,
            master_silent_after: 15 * MINUTE,
            grant_expires_after: 10 * MINUTE,
            client_silent_after: 2 * MINUTE,
            retry_within: 7 * DAY,
            // Below the ports that Linux hands out by itself.
            gang_ports: [20_000, 29_499],
            admins: Vec::new(),
            admin_groups: Vec::new(),
            requests: RequestLimits::default(),
            policy: Limits::default(),
            web: WebConfig::default(),
            queue: Vec::new(),
            rule: Vec::new(),
        }
    }
}

impl Config {
    /// How long after its end a job that did not succeed keeps what it needs to run again.
    pub(crate) fn retry_window(&self) -> Millis {
        self.retry_within.min(self.keep_history)
    }

    pub fn queues(&self) -> QueueFile {
        QueueFile { queue: self.queue.clone(), rule: self.rule.clone() }
    }
}

/// The tree as people write it, with each table's keys on one line each and its name first.
pub fn queue_toml(file: &QueueFile) -> Result<String, toml::ser::Error> {
    let queues = file.queue.iter().map(|queue| ("queue", toml::Table::try_from(queue)));
    let rules = file.rule.iter().map(|rule| ("rule", toml::Table::try_from(rule)));
    let tables = queues.chain(rules).map(|(kind, table)| {
        let mut entries = Vec::from_iter(table?);
        entries.sort_by_key(|(key, _)| key != "name");
        let lines = entries.iter().map(|(key, value)| format!("{key} = {value}\n"));
        Ok(format!("[[{kind}]]\n{}", lines.collect::<String>()))
    });
    Ok(tables.collect::<Result<Vec<_>, toml::ser::Error>>()?.join("\n"))
}
