//! The commands that make jobs.

use std::{collections::HashMap, ffi::OsString, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use heddle_client::{Client, patiently};
use heddle_proto::{Console, ContactRequest, JobState, LogsRequest, SubmitResponse};
use prost::Message;

use crate::{
    connect,
    daemon::Interruptions,
    follow, interactive,
    job_options::{Draft, JobOptions},
    keyboard,
    terminal::{self, plain, tell},
};

/// How long a submission may still take after Ctrl-C.
const CANCEL_PATIENCE: Duration = Duration::from_secs(1);
/// How long `run` waits in silence for its job to start.
const QUIET_WAIT: Duration = Duration::from_secs(2);

async fn submit(client: &Client, mut draft: Draft) -> Result<SubmitResponse> {
    let (mut job, sources) = (std::mem::take(&mut draft.job), std::mem::take(&mut draft.sources));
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
    ensure!(job.encoded_len() <= limit, "the job is over the limit of 32 MiB");
    let response = match draft.key.take() {
        Some(key) => client.submit_once(job, key).await?,
        None => SubmitResponse { existed: false, ..client.submit(job).await? },
    };
    if response.existed {
        tell(format_args!("job {} has that key already, so nothing was submitted", response.id));
    }
    for warning in &response.warnings {
        tell(format_args!("warning: job {}: {}", response.id, plain(warning)));
    }
    Ok(response)
}

#[derive(Args)]
pub(crate) struct SubmitCommand {
    /// A job file that ends in .toml, or else a script with #SBATCH lines, and then its arguments
    #[arg(value_name = "FILE", required_unless_present = "command")]
    job_file: Option<PathBuf>,
    /// The program and its arguments
    #[arg(last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: JobOptions,
}

impl SubmitCommand {
    pub(crate) fn has_script(&self) -> bool {
        self.job_file.as_ref().is_some_and(|file| {
            !file.extension().is_some_and(|end| end.eq_ignore_ascii_case("toml"))
        })
    }

    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let has_script = self.has_script();
        let job = match self.job_file {
            None => self.options.for_command(self.command)?,
            Some(file) if has_script => self.options.for_script(&file, self.command)?,
            Some(file) => {
                ensure!(self.command.is_empty(), "a job file takes no arguments or command");
                self.options.for_file(&file)?
            }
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
    /// Give the task a terminal, for a shell or an editor
    #[arg(long)]
    pty: bool,
    /// Leave standard input alone; the job then goes on if this command is lost
    #[arg(long, short, conflicts_with = "pty")]
    no_stdin: bool,
    #[command(flatten)]
    options: JobOptions,
}

impl RunCommand {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let mut job = self.options.for_command(self.command)?;
        let has_console =
            self.pty || (!self.no_stdin && keyboard::has_input() && job.job.runs_once());
        for command in
            job.job.stages.iter_mut().flat_map(|stage| &mut stage.command).filter(|_| has_console)
        {
            command.console = Some(Console { terminal: self.pty.then(keyboard::window_size) });
            // A container has none of this shell's variables.
            let kind = std::env::var("TERM").ok().filter(|_| self.pty);
            command.env.splice(..0, kind.map(|kind| format!("TERM={kind}").into()));
        }
        let has_output = job.job.stages.iter().flat_map(|s| &s.command).any(|c| c.output != "none");
        // The output of a master's containers is for `heddle logs`.
        let stage =
            job.job.stages.iter().any(|stage| stage.master.is_some()).then(|| "master".into());
        let client = connect().await?;
        // Caught from here on, so that no job is left behind by an early Ctrl-C.
        let mut interruptions = Interruptions::new()?;
        let mut impatience = Interruptions::new()?;
        let SubmitResponse { id, warnings, existed } = tokio::select! {
            response = submit(&client, job) => response?,
            () = async { impatience.next().await; tokio::time::sleep(CANCEL_PATIENCE).await } => {
                bail!("the host did not answer; see `heddle jobs` for whether it took the job")
            }
        };
        let request =
            LogsRequest { id, stage, follow: true, every_attempt: true, ..LogsRequest::default() };
        let feed = async |is_terminal| {
            let fed = if has_console && !existed {
                interactive::attend(&client, id, is_terminal).await
            } else {
                Ok(())
            };
            // What a task makes of a part of its input must not pass for its result.
            if fed.is_err() {
                client.cancel(&[id]).await?;
            }
            fed
        };
        let output = async {
            if self.pty {
                // Its log has only what the terminal did not get.
                feed(true).await?;
            }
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
            Err(error) = feed(false), if !self.pty => return Err(error),
            gave_up = attend => return gave_up,
        };
        if !has_console && !self.no_stdin && keyboard::has_unread_input() {
            tell(
                "warning: standard input goes only to a job of one task that cannot run again, so this one got none",
            );
        }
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
