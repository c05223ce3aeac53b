//! Fetches the cluster's own past from its host, to simulate.

use anyhow::Result;
use heddle_client::{Client, Error};
use heddle_core::{Millis, QueueTree};
use heddle_proto::{Empty, HistoryRequest};
use heddle_server::replay;
use heddle_sim::{Machines, Workload};

pub(crate) async fn workload(
    client: &Client,
    span_ms: Millis,
    machines: Option<Machines>,
    queues: Option<QueueTree>,
) -> Result<Workload> {
    let answer = client.jobs().history(HistoryRequest { span_ms }).await;
    let (mut pages, mut past) = (answer.map_err(Error::from)?.into_inner(), Vec::new());
    while let Some(page) = pages.message().await.map_err(Error::from)? {
        past.extend(page.jobs);
    }
    let machines = match machines {
        Some(machines) => machines,
        None => replay::machines(client.nodes().await?),
    };
    let workload = replay::workload(past, machines)?;
    let workload = match queues {
        Some(queues) => workload.admitted_to(queues),
        // These jobs were admitted once, and a queue that has closed since must not drop them.
        None => Workload { queues: known_queues(client).await?, ..workload },
    };
    Ok(workload.prepared())
}

async fn known_queues(client: &Client) -> Result<QueueTree> {
    let file = client.queues().export(Empty {}).await.map_err(Error::from)?;
    Ok(QueueTree::new(toml::from_str(&file.get_ref().toml)?)?)
}
