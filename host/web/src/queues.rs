//! The queue tree, with what each queue is guaranteed, is due and uses.

use askama::Template;
use axum::extract::Query;
use heddle_proto::{Empty, Queue, Resources};

use crate::{
    figures::{CPUS, GPUS, MEMORY, Resource, count, share},
    visit::{Page, Visit, render},
};

const ROWS: usize = 200;
const DEEPEST_INDENT: usize = 5;

#[derive(Default, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Choice {
    q: String,
}

/// An amount in words, and as a part of the cluster in per cent.
type Amount = (String, f64);

struct Cell {
    title: &'static str,
    used: Amount,
    demand: Amount,
    guarantee: Option<Amount>,
    share: Option<Amount>,
    maximum: Option<Amount>,
}

struct Row {
    depth: usize,
    cells: Vec<Cell>,
    queue: Queue,
}

#[derive(Template)]
#[template(path = "queues.html")]
struct Queues {
    resources: Vec<Resource>,
    rows: Vec<Row>,
    left_out: usize,
    choice: Choice,
}

fn cell(queue: &Queue, root: &Queue, Resource { title, amount, show }: Resource) -> Cell {
    let of = |amounts: &Option<Resources>| amounts.as_ref().map(amount);
    let whole = of(&root.maximum).unwrap_or(0);
    let put = |part| (show(part), share(part, whole));
    Cell {
        title,
        used: put(of(&queue.used).unwrap_or(0)),
        demand: put(of(&queue.demand).unwrap_or(0)),
        guarantee: of(&queue.guarantee).filter(|&part| part > 0 && queue.parent.is_some()).map(put),
        share: of(&queue.share).filter(|&part| part > 0).map(put),
        maximum: of(&queue.maximum).filter(|&most| most < whole || queue.parent.is_none()).map(put),
    }
}

pub(crate) async fn page(visit: Visit, Query(choice): Query<Choice>) -> Page {
    let mut queues = visit.queues().list(Empty {}).await?.into_inner().queues;
    let root = queues.first().cloned().unwrap_or_default();
    let has = |amounts: &Option<Resources>, of: Resource| amounts.as_ref().map(of.amount) > Some(0);
    let shown = [
        (CPUS, true),
        (GPUS, has(&root.maximum, GPUS) || has(&root.demand, GPUS)),
        (MEMORY, has(&root.demand, MEMORY)),
    ];
    let resources = Vec::from_iter(
        shown.into_iter().filter_map(|(resource, is_shown)| is_shown.then_some(resource)),
    );
    queues.retain(|queue| queue.name.contains(choice.q.trim()));
    let left_out = queues.len().saturating_sub(ROWS);
    let row = |queue: Queue| Row {
        depth: queue
            .parent
            .as_ref()
            .map_or(0, |_| queue.name.split('.').count().min(DEEPEST_INDENT)),
        cells: resources.iter().map(|&resource| cell(&queue, &root, resource)).collect(),
        queue,
    };
    let rows = queues.into_iter().take(ROWS).map(row).collect();
    render(&Queues { resources, rows, left_out, choice })
}
