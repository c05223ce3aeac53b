//! Nodes, each GPU's health, and who holds it.

use askama::Template;
use axum::extract::{Multipart, Path, Query};
use heddle_core::{WHOLE_GPU, units};
use heddle_describe::{elapsed, joined, node as words, pairs};
use heddle_proto::{DrainRequest, Gpu, Holder, NODE_STATES, Node, NodeFilter, NodeList};
use tonic::Code;

use crate::{
    figures::{CPUS, MEMORY, Resource, count, share},
    visit::{Done, Page, Refusal, Visit, query, render},
};

const ROWS: u32 = 30;
const TASKS_LISTED: usize = 200;

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Choice {
    q: String,
    state: String,
    after: String,
}

struct Device<'a> {
    number: usize,
    gpu: &'a Gpu,
    /// In per cent.
    booked: f64,
    holders: Vec<&'a Holder>,
}

fn devices(node: &Node) -> Vec<Device<'_>> {
    let device = |(number, (gpu, &free))| {
        let holders = Vec::from_iter(words::holders(node, number));
        let booked =
            if holders.is_empty() { 0.0 } else { 100.0 - share(u64::from(free), WHOLE_GPU) };
        Device { number, gpu, booked, holders }
    };
    node.gpus.iter().zip::<&Vec<u32>>(&node.free_millis_by_gpu).enumerate().map(device).collect()
}

/// In words, and in per cent.
fn gauge(node: &Node, resource: &Resource) -> (String, f64) {
    let (booked, all) = words::booked(node, resource.amount);
    (words::part_of((booked, all), resource.show), share(booked, all))
}

#[derive(Template)]
#[template(path = "nodes.html")]
struct Nodes {
    list: NodeList,
    /// Links.
    first: Option<String>,
    next: Option<String>,
    choice: Choice,
}

pub(crate) async fn list(visit: Visit, Query(choice): Query<Choice>) -> Page {
    let filter = NodeFilter {
        names: Vec::new(),
        state: Some(choice.state.clone()).filter(|state| !state.is_empty()),
        search: choice.q.trim().into(),
        after: choice.after.clone(),
        limit: Some(ROWS),
    };
    let list = visit.jobs().list_nodes(filter).await?.into_inner();
    let link = |after: &str| query(&Choice { after: after.into(), ..choice.clone() });
    let next = list.nodes.last().filter(|_| list.more).map(|last| link(&last.name));
    render(&Nodes { first: (!choice.after.is_empty()).then(|| link("")), next, list, choice })
}

#[derive(Template)]
#[template(path = "node.html")]
struct NodePage {
    node: Node,
    is_admin: bool,
}

pub(crate) async fn one(visit: Visit, Path(name): Path<String>) -> Page {
    let filter = NodeFilter { names: vec![name], ..NodeFilter::default() };
    let node = visit.jobs().list_nodes(filter).await?.into_inner().nodes.pop();
    let node = node.ok_or_else(|| Refusal::new(Code::NotFound, "there is no such node"))?;
    render(&NodePage { node, is_admin: visit.identity().await?.admin })
}

#[derive(PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Change {
    Drain,
    Resume,
}

pub(crate) async fn drain(
    visit: Visit,
    Path((name, change)): Path<(String, Change)>,
    mut form: Multipart,
) -> Page {
    visit.identity().await?;
    let reason = match change {
        Change::Drain => match form.next_field().await? {
            Some(field) => field.text().await?,
            None => String::new(),
        },
        Change::Resume => String::new(),
    };
    let resume = change == Change::Resume;
    visit.jobs().drain_nodes(DrainRequest { names: vec![name], resume, reason }).await?;
    render(&Done(if resume { "It takes work again." } else { "It takes no new work." }.into()))
}
