//! The commands that stay with a job: `wait` and `logs`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use heddle_client::Client;
use heddle_proto::{JobState, ListRequest, LogChunk, LogsRequest};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::{
    connect,
    terminal::{self, plain, tell},
};

const REDRAW: Duration = Duration::from_millis(200);

fn status(is_good: bool) -> ExitCode {
    if is_good { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Shows itself only on a terminal, and clears itself when dropped.
pub(crate) fn progress_bar(unit: &str) -> ProgressBar {
    let template =
        format!("{{bar:30}} {{human_pos}}/{{human_len}} {unit}  {{elapsed}}  {{wide_msg}}");
    let style =
        ProgressStyle::with_template(&template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Never returns.
pub(crate) async fn show_progress<T>(client: &Client, ids: &[u64]) -> T {
    let bar = progress_bar("tasks");
    while !bar.is_hidden() {
        tokio::time::sleep(REDRAW).await;
        let Ok(jobs) = client.list(ListRequest { ids: ids.into(), ..Default::default() }).await
        else {
            continue;
        };
        let sum =
            |count: fn(&_) -> u64| jobs.iter().flat_map(|job| &job.tasks).map(count).sum::<u64>();
        bar.set_length(sum(|tasks: &heddle_proto::TaskCounts| tasks.total));
        bar.set_position(sum(|tasks| tasks.ended()));
        let [running, pending, failed] =
            [sum(|t| t.running), sum(|t| t.pending), sum(|t| t.failed)];
        bar.set_message(format!("{running} running, {pending} pending, {failed} failed"));
    }
    std::future::pending().await
}

#[derive(Args)]
pub(crate) struct WaitCommand {
    #[arg(value_name = "ID", required = true)]
    ids: Vec<u64>,
}

impl WaitCommand {
    pub(crate) async fn run(self, json: bool) -> Result<ExitCode> {
        let client = connect().await?;
        let mut ends = tokio::select! {
            ends = client.wait(&self.ids) => ends,
            never = show_progress(&client, &self.ids) => never,
        }?;
        ends.sort_by_key(|end| end.id);
        terminal::report(json, &ends, |ends| {
            for (end, reason) in ends.iter().filter_map(|end| Some((end, end.reason.as_ref()?))) {
                tell(format_args!("job {} {}: {}", end.id, end.state().name(), plain(reason)));
            }
            Ok(())
        })?;
        Ok(status(ends.iter().all(|end| end.state() == JobState::Succeeded)))
    }
}

#[derive(Args)]
pub(crate) struct LogsCommand {
    id: u64,
    /// Only this stage
    #[arg(long)]
    stage: Option<String>,
    /// Only this task, counted from 0
    #[arg(long, value_name = "N")]
    task: Option<u32>,
    /// This attempt, counted from 1 [default: the one that succeeded, or the latest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    /// Wait for tasks to start, and stream until they end
    #[arg(long, short)]
    follow: bool,
    /// Of what each task has written so far, only the last 128 KiB or a little more
    #[arg(long)]
    recent: bool,
}

impl LogsCommand {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let Self { id, stage, task, attempt, follow, recent } = self;
        let request =
            LogsRequest { id, stage, task, attempt, follow, recent, ..LogsRequest::default() };
        copy_logs(&connect().await?, request).await.map(status)
    }
}

/// Copies each of the task's streams to the same one here. Returns whether nothing was missing.
pub(crate) async fn copy_logs(client: &Client, request: LogsRequest) -> Result<bool> {
    // These write on other threads, so that a stalled pager doesn't stall the connection.
    let (mut stdout, mut stderr, mut is_whole) = (tokio::io::stdout(), tokio::io::stderr(), true);
    let copy = async |chunk: LogChunk| {
        is_whole &= !chunk.is_missing;
        chunk.remark.iter().for_each(|remark| tell(plain(remark)));
        let to: &mut (dyn AsyncWrite + Unpin) =
            if chunk.is_stderr { &mut stderr } else { &mut stdout };
        to.write_all(&chunk.data).await?;
        to.flush().await
    };
    client.logs(request, copy).await?;
    Ok(is_whole)
}
