//! `heddle nodes` and `heddle node`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use heddle_client::patiently;
use heddle_core::{WHOLE_GPU, units};
use heddle_describe::node;
use heddle_proto::{DrainRequest, NODE_STATES, Node, NodeFilter, NodeList, Resources};

use crate::{
    connect,
    report::TABLE_ROWS,
    terminal::{self, joined, pairs, plain, print, tell},
};

/// How many nodes a note names.
const NAMED: usize = 5;
const LOOK_AGAIN: Duration = Duration::from_secs(1);

#[derive(Subcommand)]
pub(crate) enum NodeCommand {
    /// Give nodes no new work; their tasks run on
    Drain {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
        /// For `heddle nodes` to show
        #[arg(long)]
        reason: Option<String>,
        /// Return only once they have no task left
        #[arg(long)]
        wait: bool,
    },
    /// Let drained nodes take work again
    Resume {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
}

impl NodeCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let (names, resume, reason, wait) = match self {
            Self::Drain { names, reason, wait } => (names, false, reason.unwrap_or_default(), wait),
            Self::Resume { names } => (names, true, String::new(), false),
        };
        let request = DrainRequest { names: names.clone(), resume, reason };
        let client = connect().await?;
        patiently(|| async { client.jobs().drain_nodes(request.clone()).await }).await?;
        loop {
            let filter = NodeFilter { names: names.clone(), ..NodeFilter::default() };
            let nodes = client.some_nodes(filter).await?.nodes;
            if let Some(node) = nodes.iter().find(|node| wait && node.drain_note.is_none()) {
                bail!("node {} has been resumed meanwhile", node.name);
            }
            if let Some(node) = nodes.iter().find(|node| wait && node.state == "lost") {
                bail!("node {} is lost, so its tasks may still be running", node.name);
            }
            if !wait || nodes.iter().all(|node| node.running == 0) {
                return terminal::report(json, &nodes, |nodes| print_nodes(nodes));
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    }
}

#[derive(Args)]
pub(crate) struct NodesCommand {
    /// List each GPU instead
    #[arg(long)]
    gpus: bool,
    /// Only in this state; draining takes in drained, and troubled is any but ready, or with a GPU withdrawn
    #[arg(long, value_parser = NODE_STATES)]
    state: Option<String>,
    /// Only with these words somewhere in the name, the rack, a KEY=VALUE label or the GPUs' model
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Only the first N by name [default: 100 in a table, or 20 with --gpus; all in JSON]
    #[arg(long, value_name = "N")]
    limit: Option<u32>,
}

impl NodesCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let limit =
            self.limit.or((!json).then_some(if self.gpus { TABLE_ROWS / 5 } else { TABLE_ROWS }));
        let search = self.search.unwrap_or_default();
        let filter = NodeFilter { state: self.state, search, limit, ..NodeFilter::default() };
        let NodeList { nodes, more, counts } = connect().await?.some_nodes(filter).await?;
        terminal::report(json, &nodes, |nodes| match self.gpus {
            true => print_gpus(nodes),
            false => print_nodes(nodes).and_then(|()| print_notes(nodes)),
        })?;
        if more && self.limit.is_none() {
            let counts = counts.iter().filter(|(_, count)| **count > 0);
            let counts = joined(counts.map(|(state, count)| format!("{count} {state}")));
            tell(format_args!(
                "showing {} nodes (there are {counts}); --limit, --state and --search show others",
                nodes.len()
            ));
        }
        Ok(())
    }
}

pub(crate) fn print_nodes(nodes: &[Node]) -> Result<()> {
    let row = |node: &Node| {
        let used =
            |amount: fn(&Resources) -> u64, show| node::part_of(node::booked(node, amount), show);
        let models = Some(node::models(&node.gpus)).filter(|models| !models.is_empty());
        [
            node.name.clone(),
            node.state.clone(),
            node.running.to_string(),
            used(|r| r.cpu_millis, units::thousandths),
            used(|r| r.memory_mib, units::size),
            used(|r| r.gpu_millis, units::thousandths)
                + &models.map(|models| format!(" ({models})")).unwrap_or_default(),
            node::other(node),
            node.rack.clone(),
            pairs(&node.labels),
        ]
    };
    let header = ["name", "state", "tasks", "cpus", "memory", "gpus", "other", "rack", "labels"];
    terminal::headed(header, nodes.iter().map(row))
}

/// Nodes that have the same note share a line.
fn print_notes(nodes: &[Node]) -> Result<()> {
    let mut notes = BTreeMap::<String, Vec<&str>>::new();
    for node in nodes {
        node::notes(node)
            .into_iter()
            .for_each(|note| notes.entry(note).or_default().push(&node.name));
    }
    notes.iter().try_for_each(|(note, names)| {
        let more = if names.len() > NAMED {
            format!(" and {} more", names.len() - NAMED)
        } else {
            String::new()
        };
        print(plain(&format!("{}{more}: {note}", joined(names.iter().take(NAMED)))))
    })
}

fn print_gpus(nodes: &[Node]) -> Result<()> {
    let rows = nodes.iter().flat_map(|node| {
        node.gpus.iter().zip(&node.free_millis_by_gpu).enumerate().map(|(number, (gpu, &free))| {
            let booked =
                format!("{} booked", units::thousandths(WHOLE_GPU.saturating_sub(free.into())));
            [
                node.name.clone(),
                number.to_string(),
                gpu.id.clone(),
                gpu.model.clone(),
                if gpu.memory_mib > 0 { units::size(gpu.memory_mib) } else { "-".into() },
                node::nearest(gpu),
                gpu.fault.as_ref().map_or(booked, |fault| format!("withdrawn: {fault}")),
                joined(
                    node::holders(node, number).map(|by| format!("job {} of {}", by.job, by.user)),
                ),
            ]
        })
    });
    terminal::headed(["node", "gpu", "id", "model", "memory", "nearest", "state", "held by"], rows)
}
