//! `heddle queues`.

use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use heddle_client::{Error, patiently};
use heddle_core::QueueTree;
use heddle_proto::{Empty, Queue, QueueChanges, QueueFile, Resources};
use heddle_server::{Config, queue_toml};

use crate::{
    connect, input,
    terminal::{self, joined, plain, print, tell},
};

#[derive(Args)]
pub(crate) struct QueuesCommand {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Replace the queue tree while jobs run
    Apply {
        /// [[queue]] and [[rule]] tables, alone or in a host's configuration
        file: PathBuf,
    },
    /// Print the tree that is in force, as TOML
    Export,
    /// Print a YARN capacity-scheduler.xml or fair-scheduler.xml as a tree to apply
    Import { file: PathBuf },
}

pub(crate) fn read_tree(path: &Path) -> Result<QueueTree> {
    QueueTree::new(input::read_toml::<Config>(path)?.queues())
        .with_context(|| path.display().to_string())
}

impl QueuesCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let host = async || connect().await.map(|client| client.queues());
        match self.action {
            None => {
                let host = host().await?;
                let answer = patiently(|| async { host.clone().list(Empty {}).await }).await?;
                terminal::report(json, &answer.queues, |queues| print_queues(queues))
            }
            Some(Action::Apply { file }) => {
                let toml = queue_toml(read_tree(&file)?.file())?;
                let answer = host().await?.apply(QueueFile { toml }).await.map_err(Error::from)?;
                terminal::report(json, answer.get_ref(), print_changes)
            }
            Some(Action::Export) => {
                let host = host().await?;
                let answer = patiently(|| async { host.clone().export(Empty {}).await }).await?;
                terminal::report(json, &answer, |file| print(file.toml.trim_end()))
            }
            Some(Action::Import { file }) => import(&file, json),
        }
    }
}

fn import(path: &Path, json: bool) -> Result<()> {
    let import = heddle_yarn::import(&input::read_text(path)?);
    let heddle_yarn::Import { policy, file, notes } =
        import.with_context(|| path.display().to_string())?;
    let toml = queue_toml(&file)?;
    let report = serde_json::json!({ "policy": policy, "toml": toml, "not_carried_over": notes });
    terminal::report(json, &report, |_| {
        let mut lines = vec![format!("Apply this, and then run `heddle policy set {policy}`.")];
        if !notes.is_empty() {
            lines.push("Not carried over, or changed:".into());
        }
        lines.extend(notes.iter().map(|n| plain(&format!("  {}: {}", n.setting, n.reason))));
        // They stay with the file, and must be seen even when that is all that gets them.
        if !std::io::stdout().is_terminal() {
            lines.iter().for_each(tell);
        }
        lines.iter().try_for_each(|line| print(format_args!("# {line}")))?;
        print(format_args!("\n{}", toml.trim_end()))
    })
}

fn print_changes(QueueChanges { added, removed, draining }: &QueueChanges) -> Result<()> {
    let kinds = [("added", added), ("removed", removed), ("kept until their jobs end", draining)];
    let kinds = kinds.iter().filter(|(_, names)| !names.is_empty());
    let parts = kinds.map(|(kind, names)| format!("; {kind}: {}", joined(*names)));
    print(plain(&format!("the queues are applied{}", parts.collect::<String>())))
}

pub(crate) fn print_queues(queues: &[Queue]) -> Result<()> {
    // A resource that nothing books would only fill the table.
    let wanted = queues.first().and_then(|root| root.demand.clone()).unwrap_or_default();
    let shows_memory = wanted.memory_mib > 0 || wanted.cpu_millis == 0;
    let cell = |amounts: &Option<Resources>| {
        let amounts = amounts.as_ref().map(heddle_server::resources).map(|mut amounts| {
            amounts.memory_mib *= u64::from(shows_memory);
            amounts.to_string()
        });
        amounts.unwrap_or("-".into())
    };
    let row = |queue: &Queue| {
        let depth = queue.parent.as_ref().map_or(0, |_| queue.name.split('.').count());
        let is_capped = queue.parent.is_none() || queue.maximum != queues[0].maximum;
        [
            "  ".repeat(depth) + &queue.name,
            queue.state.clone() + if queue.preempt { ", preempts" } else { "" },
            cell(&queue.guarantee),
            cell(&queue.share),
            cell(&queue.used),
            cell(&queue.demand),
            if is_capped { cell(&queue.maximum) } else { "-".into() },
            queue.running_jobs.to_string(),
            queue.waiting_jobs.to_string(),
        ]
    };
    let header =
        ["queue", "state", "guarantee", "share", "used", "demand", "maximum", "running", "waiting"];
    terminal::headed(header, queues.iter().map(row))
}
