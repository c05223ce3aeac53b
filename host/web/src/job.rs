//! One job: why it waits, its stages, its attempts and their output.

use askama::Template;
use axum::{
    body::{Body, Bytes},
    extract::{Path, Query},
    http::header,
    response::IntoResponse,
};
use futures_util::{StreamExt, stream};
use heddle_core::units;
use heddle_describe::{elapsed, job as words, pairs};
use heddle_proto::{
    Attempt, Job, JobDetail, JobIds, LogChunk, LogsRequest, ShowRequest, WhyRequest,
};

use crate::{
    figures::{count, share},
    timeline::Timeline,
    visit::{Done, Page, Refusal, Visit, query, render},
};

const ATTEMPTS_DRAWN: u32 = 300;
const ATTEMPTS_LISTED: usize = 50;
const STAGES_LISTED: usize = 100;

/// Whose output to show. An empty field of the form means the usual one.
#[derive(Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub(crate) struct Choice {
    stage: Option<String>,
    task: Option<u32>,
    attempt: Option<u32>,
}

/// The query that shows its output.
pub(crate) fn link(attempt: &Attempt) -> String {
    let Attempt { stage, task, attempt, .. } = attempt;
    query(&Choice { stage: Some(stage.clone()), task: Some(*task), attempt: Some(*attempt) })
}

#[derive(Template)]
#[template(path = "job.html")]
struct JobPage {
    visit: Visit,
    job: Job,
    detail: JobDetail,
    reasons: Vec<String>,
    timeline: Option<Timeline>,
    is_own: bool,
    choice: Choice,
}

pub(crate) async fn page(
    visit: Visit,
    Path(id): Path<u64>,
    Query(mut choice): Query<Choice>,
) -> Page {
    let me = visit.identity().await?;
    let mut detail =
        visit.jobs().show(ShowRequest { id, attempts: ATTEMPTS_DRAWN }).await?.into_inner();
    let job = detail.job.take().unwrap_or_default();
    let reasons = match job.ended {
        None => visit.jobs().why(WhyRequest { id }).await?.into_inner().reasons,
        Some(_) => Vec::from_iter(job.reason.clone()),
    };
    // The default must not move while the job runs, or the output would jump from task to task.
    let failed =
        detail.attempts.iter().find(|attempt| job.ended.is_some() && attempt.state == "failed");
    if let Some(failed) =
        failed.filter(|_| choice.stage.is_none() && choice.task.is_none() && job.reason.is_some())
    {
        (choice.stage, choice.task) = (Some(failed.stage.clone()), Some(failed.task));
    }
    choice.stage = choice.stage.or_else(|| Some(detail.stages.first()?.name.clone()));
    let stage = detail.stages.iter().find(|stage| choice.stage.as_ref() == Some(&stage.name));
    choice.task = choice.task.or(stage.map(|stage| stage.first_index));
    let timeline = Timeline::new(&detail.attempts, &visit.zone);
    render(&JobPage {
        is_own: me.admin || me.user == job.user,
        visit,
        job,
        detail,
        reasons,
        timeline,
        choice,
    })
}

fn text(chunk: LogChunk) -> Bytes {
    chunk.remark.map_or(chunk.data, |remark| format!("[{remark}]\n").into())
}

/// It streams until the task ends.
pub(crate) async fn log(
    visit: Visit,
    Path(id): Path<u64>,
    Query(choice): Query<Choice>,
) -> Result<impl IntoResponse, Refusal> {
    let Choice { stage, task, attempt } = choice;
    let request =
        LogsRequest { id, stage, task, attempt, follow: true, recent: true, ..Default::default() };
    let mut chunks = visit.jobs().logs(request).await?.into_inner();
    // A refusal comes in place of the first chunk.
    let first = chunks.message().await?;
    let all = stream::iter(first.map(Ok)).chain(chunks).map(|chunk| chunk.map(text));
    Ok(([(header::CONTENT_TYPE, "text/plain; charset=utf-8")], Body::from_stream(all)))
}

pub(crate) async fn cancel(visit: Visit, Path(id): Path<u64>) -> Page {
    let answer = visit.jobs().cancel(JobIds { ids: vec![id] }).await?.into_inner();
    render(&Done(
        if answer.already_ended.is_empty() { "Cancelled." } else { "It had already ended." }.into(),
    ))
}
