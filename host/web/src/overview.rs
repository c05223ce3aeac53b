//! Use and queue length over time, with the changes of policy marked.

use askama::Template;
use axum::extract::Query;
use heddle_core::units::{self, DAY, HOUR, MINUTE};
use heddle_describe::number;
use heddle_proto::{ClusterOverview, Event, OverviewRequest};

use crate::{
    figures::{Axis, Tick, count},
    plot::{Plot, Quantity},
    visit::{Page, Visit, render},
};

const SPANS: [(&str, u64); 6] = [
    ("2m", 2 * MINUTE),
    ("10m", 10 * MINUTE),
    ("2h", 2 * HOUR),
    ("1d", DAY),
    ("7d", 7 * DAY),
    ("30d", 30 * DAY),
];
const USUAL_SPAN: usize = 1;
/// In per cent of the width. A mark that is nearer to the one before it goes without its number.
const LABEL_ROOM: f64 = 3.5;

const QUANTITIES: [Quantity; 4] = [
    Quantity {
        title: "CPUs",
        class: "cpu",
        value: |s| s.cpus,
        capacity: Some(|s| s.cpu_capacity),
        show: number,
    },
    Quantity {
        title: "GPUs",
        class: "gpu",
        value: |s| s.gpus,
        capacity: Some(|s| s.gpu_capacity),
        show: number,
    },
    Quantity {
        title: "Memory",
        class: "memory",
        value: |s| s.memory_mib,
        capacity: Some(|s| s.memory_capacity_mib),
        show: |mib| units::size(mib as u64),
    },
    Quantity {
        title: "Waiting tasks",
        class: "waiting",
        value: |s| s.waiting_tasks,
        capacity: None,
        show: number,
    },
];

#[derive(Default, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Choice {
    span: String,
}

struct Mark {
    number: usize,
    x: f64,
    has_label: bool,
    is_fault: bool,
    time: String,
    words: String,
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    cluster: ClusterOverview,
    running_tasks: String,
    span: &'static str,
    plots: [Plot; 4],
    ticks: Vec<Tick>,
    marks: Vec<Mark>,
}

impl Overview {
    fn nodes(&self, state: &str) -> u32 {
        self.cluster.nodes.get(state).copied().unwrap_or(0)
    }
}

fn words(Event { at, kind, name, user, detail, .. }: Event) -> String {
    let detail = detail.unwrap_or_default();
    let Some(policy) = name else { return format!("{} {detail}", user.unwrap_or_default()) };
    let change = heddle_proto::PolicyChange { at, kind, policy, user, detail };
    format!("{} {}", change.policy, heddle_describe::policy::change(&change))
}

pub(crate) async fn page(visit: Visit, Query(choice): Query<Choice>) -> Page {
    let (name, span) =
        SPANS.into_iter().find(|(name, _)| *name == choice.span).unwrap_or(SPANS[USUAL_SPAN]);
    let mut cluster =
        visit.reports().overview(OverviewRequest { span_ms: span }).await?.into_inner();
    let now = cluster.now.unwrap_or_default();
    cluster.samples.push(now);
    let (axis, mut last_label) = (Axis { from: now.at.saturating_sub(span), span }, f64::MIN);
    let mark = |(number, event): (usize, Event)| {
        let x = axis.x(event.at);
        let has_label = x - last_label >= LABEL_ROOM;
        last_label = if has_label { x } else { last_label };
        let (is_fault, time) = (event.kind == "policy-failed", visit.time(Some(event.at)));
        Mark { number, x, has_label, is_fault, time, words: words(event) }
    };
    render(&Overview {
        marks: (1..).zip(std::mem::take(&mut cluster.marks)).map(mark).collect(),
        plots: QUANTITIES
            .each_ref()
            .map(|quantity| Plot::new(quantity, &cluster.samples, axis, &visit.zone)),
        ticks: axis.ticks(&visit.zone),
        running_tasks: number(now.running_tasks),
        span: name,
        cluster,
    })
}
