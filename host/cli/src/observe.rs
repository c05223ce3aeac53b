//! `heddle events`, `heddle usage` and `heddle metrics`.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use heddle_client::patiently;
use heddle_describe::number;
use heddle_proto::{
    Empty, Event, EventPage, EventsRequest, UsageRequest, UsageRow, events_request::Start,
};

use crate::{
    connect, input,
    terminal::{self, plain, print, tell, time},
};

const NEWEST: u32 = 100;

#[derive(Args)]
pub(crate) struct EventsCommand {
    /// Go on with new ones, through restarts of the host; alone, it gives only those
    #[arg(long, short)]
    follow: bool,
    /// From this long ago, as in 2h, or from a date and time [default: the newest 100]
    #[arg(long, value_name = "TIME", value_parser = input::past_time)]
    since: Option<u64>,
    /// From the one after this id, to carry on where a script stopped
    #[arg(long, value_name = "ID", conflicts_with = "since")]
    after: Option<u64>,
}

fn line(event: &Event) -> String {
    let Event { at, kind, job, name, user, detail, .. } = event;
    let about = match (job, user) {
        (Some(job), Some(user)) => {
            format!("{job} ({}) of {user}", name.as_deref().unwrap_or_default())
        }
        (Some(job), None) => job.to_string(),
        (None, Some(user)) => format!("{} by {user}", name.as_deref().unwrap_or("the queues")),
        (None, None) => name.clone().unwrap_or_default(),
    };
    let detail = detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    plain(&format!("{}  {kind:<18}  {about}{detail}", time(*at)))
}

impl EventsCommand {
    /// In JSON, each event is a line.
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let start = self.after.map(Start::AfterId).or(self.since.map(Start::Since));
        let start = start.or((!self.follow).then_some(Start::Newest(NEWEST)));
        let mut out = BufWriter::new(io::stdout());
        let write = |page: EventPage| {
            if page.is_after_gap {
                tell("warning: some of the events after that one have been deleted for their age");
            }
            for event in &page.events {
                writeln!(
                    out,
                    "{}",
                    if json { serde_json::to_string(event)? } else { line(event) }
                )?;
            }
            out.flush()
        };
        Ok(connect().await?.events(EventsRequest { start, follow: self.follow }, write).await?)
    }
}

#[derive(Clone, PartialEq, ValueEnum)]
enum Group {
    User,
    Queue,
}

#[derive(Args)]
pub(crate) struct UsageCommand {
    /// From this long ago, or from a date
    #[arg(long, value_name = "TIME", value_parser = input::past_time, default_value = "7d")]
    since: u64,
    /// Up to this long ago, or to the start of a date [default: now]
    #[arg(long, value_name = "TIME", value_parser = input::past_time)]
    until: Option<u64>,
    /// What each row is for
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "user,queue")]
    by: Vec<Group>,
}

impl UsageCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let [by_user, by_queue] = [Group::User, Group::Queue].map(|group| self.by.contains(&group));
        let request = UsageRequest { since: self.since, until: self.until, by_user, by_queue };
        let client = connect().await?;
        let report = patiently(|| async { client.reports().usage(request).await }).await?;
        terminal::report(json, &report, |report| {
            tell(format_args!("from {} to {}", time(report.since), time(report.until)));
            let row = |row: &UsageRow| {
                let [user, queue] =
                    [&row.user, &row.queue].map(|name| name.clone().unwrap_or("(all)".into()));
                [
                    user,
                    queue,
                    number(row.cpu_hours),
                    number(row.gpu_hours),
                    number(row.memory_gib_hours),
                ]
            };
            terminal::headed(
                ["user", "queue", "cpu hours", "gpu hours", "gib hours"],
                report.rows.iter().map(row),
            )
        })
    }
}

pub(crate) async fn metrics(json: bool) -> Result<()> {
    let client = connect().await?;
    let text = patiently(|| async { client.reports().metrics(Empty {}).await }).await?.open_metrics;
    terminal::report(json, &text, |text| print(text.trim_end()))
}
