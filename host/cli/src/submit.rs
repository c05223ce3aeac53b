//! The commands that make and change jobs.

use std::{collections::HashMap, ffi::OsString, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail};
use clap::Args;
use heddle_client::{Client, patiently};
use heddle_proto::{
    ContactRequest, JobState, ListRequest, LogsRequest, SubmitResponse, UpdateRequest,
};
use prost::Message;

use crate::{
    connect,
    daemon::Interruptions,
    follow,
    job_options::{Draft, JobOptions},
    terminal::{self, plain, tell},
};

/// Most tasks stop at once, and then `cancel` can say that they have.
const CANCEL_PATIENCE: Duration = Duration::from_secs(1);
/// How long `run` waits in silence for its job to start.
const QUIET_WAIT: Duration = Duration::from_secs(2);

async fn submit(client: &Client, Draft { mut job, sources }: Draft) -> Result<SubmitResponse> {
    let commands = job.stages.iter_mut().flat_map(|stage| &mut stage.command);
    let mut uploaded = HashMap::new();
    for (file, path) in commands.flat_map(|command| &mut command.files).zip(sources) {
        let key = (path, file.name.clone());
        if !uploaded.contains_key(&key) {
            uploaded.insert(key.clone(), client.upload(&key.0, &key.1).await?);
        }
        file.clone_from(&uploaded[&key]);
    }
    let limit = heddle_proto::MAX_REQUEST_BYTES - 1_024;
    anyhow::ensure!(job.encoded_len() <= limit, "the job is over the limit of 32 MiB");
    let response = client.submit(job).await?;
    for warning in &response.warnings {
        tell(format_args!("warning: job {}: {}", response.id, plain(warning)));
    }
    Ok(response)
}

#[derive(Args)]
pub(crate) struct SubmitCommand {
    /// A TOML job file
    #[arg(value_name = "FILE", required_unless_present = "command", conflicts_with = "command")]
    job_file: Option<PathBuf>,
    /// The program and its arguments
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: JobOptions,
}

impl SubmitCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let job = match self.job_file {
            None => self.options.for_command(self.command)?,
            Some(file) if file.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml")) => {
                self.options.for_file(&file)?
            }
            Some(file) => bail!(
                "a job file's name ends in .toml; to run a program, write `heddle submit -- {}`",
                file.display()
            ),
        };
        let response = submit(&connect().await?, job).await?;
        terminal::report(json, &response, |response| terminal::print(response.id))
    }
}

#[derive(Args)]
pub(crate) struct RunCommand {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: JobOptions,
}

impl RunCommand {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let job = self.options.for_command(self.command)?;
        let has_output = job.job.stages.iter().flat_map(|s| &s.command).any(|c| c.output != "none");
        // The output of a master's containers is for `heddle logs`.
        let stage =
            job.job.stages.iter().any(|stage| stage.master.is_some()).then(|| "master".into());
        let client = connect().await?;
        // Caught from here on, so that no job is left behind by an early Ctrl-C.
        let mut interruptions = Interruptions::new()?;
        let mut impatience = Interruptions::new()?;
        let SubmitResponse { id, warnings } = tokio::select! {
            response = submit(&client, job) => response?,
            () = async { impatience.next().await; tokio::time::sleep(CANCEL_PATIENCE).await } => {
                bail!("the host did not answer; see `heddle jobs` for whether it took the job")
            }
        };
        let request =
            LogsRequest { id, stage, follow: true, every_attempt: true, ..LogsRequest::default() };
        let output = async {
            let copied =
                if has_output { follow::copy_logs(&client, request).await } else { Ok(true) };
            if copied.as_ref().is_err_and(terminal::is_broken_pipe) {
                client.cancel(&[id]).await?;
            }
            copied
        };
        let ends = async { Ok(client.wait(&[id]).await?) };
        let attend = async {
            tokio::select! {
                () = interruptions.next() => {}
                () = explain_wait(&client, id), if warnings.is_empty() => {}
            }
            tell(format_args!("cancelling job {id}; press Ctrl-C again to stop waiting for that"));
            tokio::select! {
                Err(error) = async { client.cancel(&[id]).await } => Err(error.into()),
                () = interruptions.next() => Ok(ExitCode::from(130)),
            }
        };
        let (is_whole, mut ends) = tokio::select! {
            done = async { tokio::try_join!(output, ends) } => done?,
            gave_up = attend => return gave_up,
        };
        let end = ends.pop().context("the host did not say how the job ended")?;
        // A task's own failure speaks for itself, as it would in a shell.
        if let Some(reason) = end.reason.filter(|reason| !reason.starts_with("the task exited")) {
            tell(format_args!("job {id}: {}", plain(&reason)));
        }
        if !is_whole && end.exit_code == 0 {
            bail!(
                "job {id} succeeded, but some of its output is missing; --output FILE keeps it all"
            );
        }
        Ok(ExitCode::from(u8::try_from(end.exit_code).unwrap_or(1)))
    }
}

/// Says once why the job has not started, if that takes a while. Never returns.
async fn explain_wait(client: &Client, id: u64) {
    tokio::time::sleep(QUIET_WAIT).await;
    let answer = client.jobs().why(heddle_proto::WhyRequest { id }).await.map(|a| a.into_inner());
    if let Some(why) = answer.ok().filter(|why| why.state() == JobState::Pending) {
        tell(format_args!("job {id} is pending: {}", plain(&why.reasons.join("; "))));
    }
    std::future::pending().await
}

async fn report_jobs(client: &Client, ids: Vec<u64>, json: bool) -> Result<()> {
    if !json {
        return Ok(());
    }
    terminal::report(json, &client.list(ListRequest { ids, ..Default::default() }).await?, |_| {
        Ok(())
    })
}

#[derive(Args)]
pub(crate) struct CancelCommand {
    #[arg(value_name = "ID", required = true)]
    ids: Vec<u64>,
}

impl CancelCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let client = connect().await?;
        for id in client.cancel(&self.ids).await? {
            tell(format_args!("job {id} had already ended"));
        }
        if tokio::time::timeout(CANCEL_PATIENCE, client.wait(&self.ids)).await.is_err() {
            tell(
                "cancelled, but some tasks are still stopping; `heddle wait` returns when they have",
            );
        }
        report_jobs(&client, self.ids, json).await
    }
}

#[derive(Args)]
pub(crate) struct UpdateCommand {
    id: u64,
    /// Higher runs first
    #[arg(long, allow_negative_numbers = true)]
    priority: i32,
}

impl UpdateCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let client = connect().await?;
        let request = UpdateRequest { id: self.id, priority: Some(self.priority) };
        patiently(|| async { client.jobs().update(request).await }).await?;
        report_jobs(&client, vec![self.id], json).await
    }
}

/// Prints where an application's master is, and a token for it.
pub(crate) async fn contact(id: u64, json: bool) -> Result<()> {
    let client = connect().await?;
    let contact =
        patiently(|| async { client.jobs().contact(ContactRequest { id }).await }).await?;
    terminal::report(json, &contact, |contact| {
        let master = contact.master.clone().unwrap_or_default();
        terminal::fields([
            ("address", master.address),
            ("tracking", master.tracking_url),
            ("token", contact.token.clone()),
        ])
    })
}
