//! The list of jobs.

use askama::Template;
use axum::extract::Query;
use heddle_describe::{elapsed, job::tasks};
use heddle_proto::{Job, JobFilter, JobState, ListRequest};

use crate::{
    figures::{count, share},
    visit::{Page, Visit, query, render},
};

const ROWS: usize = 50;

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Choice {
    q: String,
    /// A state's name, or `live`.
    state: String,
    user: String,
    queue: String,
    before: Option<u64>,
}

#[derive(Template)]
#[template(path = "jobs.html")]
struct Jobs {
    visit: Visit,
    jobs: Vec<Job>,
    /// Links.
    newest: Option<String>,
    older: Option<String>,
    is_filtered: bool,
    choice: Choice,
}

pub(crate) async fn page(visit: Visit, Query(choice): Query<Choice>) -> Page {
    let given = |text: &str| Some(text.trim().to_owned()).filter(|text| !text.is_empty());
    let filter = JobFilter {
        user: given(&choice.user),
        queue: given(&choice.queue),
        name: None,
        states: JobState::named(&choice.state).map(i32::from).into_iter().collect(),
        search: choice.q.clone(),
    };
    let include_ended = choice.state != "live";
    let is_filtered = filter != JobFilter::default() || !include_ended || choice.before.is_some();
    let (filter, limit) = (Some(filter), Some(ROWS as u64 + 1));
    let request =
        ListRequest { include_ended, limit, ids: Vec::new(), filter, before: choice.before };
    let (mut pages, mut jobs) = (visit.jobs().list(request).await?.into_inner(), Vec::new());
    while let Some(page) = pages.message().await? {
        jobs.extend(page.jobs);
    }
    let link = |before| query(&Choice { before, ..choice.clone() });
    let older = (jobs.len() > ROWS).then(|| link(Some(jobs[ROWS - 1].id)));
    jobs.truncate(ROWS);
    render(&Jobs {
        visit,
        jobs,
        newest: choice.before.map(|_| link(None)),
        older,
        is_filtered,
        choice,
    })
}
