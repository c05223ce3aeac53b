//! CPU and GPU hours over a period.

use askama::Template;
use axum::extract::Query;
use heddle_core::units::DAY;
use heddle_describe::number;
use heddle_proto::{UsageReport, UsageRequest, UsageRow};
use jiff::Timestamp;

use crate::{
    figures::percent,
    visit::{Page, Visit, render},
};

const DAYS: [u16; 4] = [1, 7, 30, 365];
const ROWS: usize = 100;

#[derive(serde::Deserialize)]
#[serde(default)]
pub(crate) struct Choice {
    days: u16,
    /// `user`, `queue`, or else both.
    by: String,
}

impl Default for Choice {
    fn default() -> Self {
        Self { days: 7, by: "user".into() }
    }
}

#[derive(Template)]
#[template(path = "usage.html")]
struct Usage {
    visit: Visit,
    report: UsageReport,
    totals: [f64; 3],
    choice: Choice,
}

fn hours(row: &UsageRow) -> [f64; 3] {
    [row.cpu_hours, row.gpu_hours, row.memory_gib_hours]
}

pub(crate) async fn page(visit: Visit, Query(choice): Query<Choice>) -> Page {
    let since =
        (Timestamp::now().as_millisecond() as u64).saturating_sub(u64::from(choice.days) * DAY);
    let request = UsageRequest {
        since,
        until: None,
        by_user: choice.by != "queue",
        by_queue: choice.by != "user",
    };
    let report = visit.reports().usage(request).await?.into_inner();
    let totals =
        std::array::from_fn(|column| report.rows.iter().map(|row| hours(row)[column]).sum());
    render(&Usage { visit, report, totals, choice })
}
