//! The `heddle` command.

mod access;
mod build;
mod change;
mod check;
mod contest;
mod daemon;
mod demo;
mod follow;
mod forward;
mod history;
mod input;
mod interactive;
mod job_options;
mod keyboard;
mod node_options;
mod nodes;
mod observe;
mod policy;
mod queues;
mod report;
mod sim;
mod submit;
mod terminal;

use std::{io, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{
    CommandFactory, Parser, Subcommand,
    error::{ContextKind, ContextValue, ErrorKind},
};
use heddle_client::Client;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    prelude::*,
};

use crate::change::Act;

/// Runs batch jobs on CPU and GPU clusters, under a scheduling policy that you can swap live.
///
/// HEDDLE_HOME is the folder for the store, the socket and the logs. HEDDLE_TOKEN reaches a host on
/// another machine.
#[derive(Parser)]
#[command(name = "heddle", version, max_term_width = 100)]
struct Cli {
    /// Print the result, or a daemon's log, as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Show Heddle at work on a throwaway cluster
    Demo {
        /// Leave the cluster and its dashboard running, until Ctrl-C
        #[arg(long)]
        keep: bool,
    },
    /// Run a host and one agent
    Up(daemon::UpCommand),
    /// Run the resource manager
    Host(daemon::HostCommand),
    /// Offer this machine to the host as a node
    Agent(daemon::AgentCommand),
    /// Let the users of a login node reach the host without tokens
    Relay(daemon::RelayCommand),
    /// Run a command on the cluster, stream its output, and exit with its status
    Run(submit::RunCommand),
    /// Queue a command, a job file or a Slurm script, and print the job's id
    Submit(submit::SubmitCommand),
    /// Wait for jobs to end; exit with 0 only if all succeeded
    Wait(follow::WaitCommand),
    /// Stop jobs, and drop their waiting tasks
    Cancel(change::Jobs),
    /// Let jobs start no more tasks for now
    Hold(change::Jobs),
    /// Let jobs that are held go on
    Release(change::Jobs),
    /// Stop jobs' running tasks, and run those again
    Requeue(change::Jobs),
    /// Run again what failed of a job that has ended
    Retry(change::RetryCommand),
    /// Change a job that has not ended
    Update(change::UpdateCommand),
    /// Run a program beside a running task of yours, with its user, limits and GPUs
    Exec(interactive::ExecCommand),
    /// Reach a port on the node of a running task of yours, from this machine's loopback
    Forward(forward::ForwardCommand),
    /// Print a job's output
    Logs(follow::LogsCommand),
    /// List jobs
    Jobs(report::JobsCommand),
    /// Describe a job, with its stages and attempts
    Show(report::ShowCommand),
    /// Say why a job waits, or how it ended
    Why { id: u64 },
    /// Give the address of an application's master, and a token that it can check
    Master { id: u64 },
    /// List nodes
    Nodes(nodes::NodesCommand),
    /// Take nodes out for maintenance, and bring them back
    #[command(subcommand)]
    Node(nodes::NodeCommand),
    /// List the queues with their guarantees, shares, use and demand, or change them
    Queues(queues::QueuesCommand),
    /// See, swap, write and check scheduling policies
    #[command(subcommand)]
    Policy(policy::PolicyCommand),
    /// Compare policies on a workload, in virtual time
    Sim(sim::SimCommand),
    /// Print a link that opens the dashboard as you
    Web,
    /// List what has happened to jobs, nodes and the policy
    Events(observe::EventsCommand),
    /// Sum the CPU and GPU hours of each user and queue
    Usage(observe::UsageCommand),
    /// Print what Prometheus gets from /metrics
    Metrics,
    /// Make, list and revoke credentials for agents and users
    #[command(subcommand)]
    Token(access::TokenCommand),
    /// List what administrators have done
    Audit {
        /// Only the newest N
        #[arg(long, value_name = "N", default_value_t = 100)]
        limit: u32,
    },
    /// Say which host this is talking to, and who it takes you for
    Whoami,
    /// Print a script that completes commands and flags in your shell
    Completions { shell: clap_complete::Shell },
    #[command(name = heddle_agent::SUPERVISE_COMMAND, hide = true)]
    Supervise { folder: PathBuf, slot: u32 },
    #[command(name = heddle_agent::CONTAIN_COMMAND, hide = true)]
    Contain { channel: i32 },
}

async fn connect() -> Result<Client> {
    Ok(Client::connect(heddle_client::route()?).await?)
}

async fn dispatch(Cli { json, command }: Cli) -> Result<ExitCode> {
    match command {
        Command::Run(command) => return command.run().await,
        Command::Exec(command) => return command.run().await,
        Command::Contain { channel } => return Ok(heddle_agent::contain(channel).await?),
        Command::Wait(command) => return command.run(json).await,
        Command::Logs(command) => return command.run().await,
        Command::Demo { keep } => demo::run(keep).await,
        Command::Up(command) => command.run(json).await,
        Command::Host(command) => command.run(json).await,
        Command::Agent(command) => command.run().await,
        Command::Relay(command) => command.run().await,
        Command::Token(command) => command.run(json).await,
        Command::Audit { limit } => access::audit(limit, json).await,
        Command::Whoami => access::who_am_i(json).await,
        Command::Submit(command) => command.run(json).await,
        Command::Cancel(jobs) => jobs.run(Act::Cancel, json).await,
        Command::Hold(jobs) => jobs.run(Act::Hold, json).await,
        Command::Release(jobs) => jobs.run(Act::Release, json).await,
        Command::Requeue(jobs) => jobs.run(Act::Requeue, json).await,
        Command::Retry(command) => command.run(json).await,
        Command::Forward(command) => command.run(json).await,
        Command::Update(command) => command.run(json).await,
        Command::Jobs(command) => command.run(json).await,
        Command::Show(command) => command.run(json).await,
        Command::Why { id } => report::why(id, json).await,
        Command::Master { id } => submit::contact(id, json).await,
        Command::Nodes(command) => command.run(json).await,
        Command::Web => access::web(json).await,
        Command::Events(command) => command.run(json).await,
        Command::Usage(command) => command.run(json).await,
        Command::Metrics => observe::metrics(json).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            let all = Cli::command();
            let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
            let mut root = clap::Command::new("heddle")
                .version(heddle_proto::VERSION)
                .args(all.get_arguments().cloned())
                .subcommands(shown);
            clap_complete::generate(shell, &mut root, "heddle", &mut script);
            terminal::print(String::from_utf8_lossy(&script))
        }
        Command::Node(command) => command.run(json).await,
        Command::Queues(command) => command.run(json).await,
        Command::Policy(command) => command.run(json).await,
        Command::Sim(command) => command.run(json).await,
        Command::Supervise { folder, slot } => Ok(heddle_agent::supervise(&folder, slot)?),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn start_logging(is_daemon: bool, is_json: bool) {
    let level = std::env::var("HEDDLE_LOG").ok().and_then(|level| level.parse().ok());
    let level = level.unwrap_or(LevelFilter::INFO);
    let logger = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_ansi(io::IsTerminal::is_terminal(&io::stderr()))
        .with_target(false)
        // A closed standard error must not bring a host down.
        .log_internal_errors(false)
        .with_max_level(level);
    // The libraries' details would drown Heddle's own.
    let own =
        Targets::new().with_target("heddle", level).with_default(level.min(LevelFilter::INFO));
    match is_daemon {
        true if is_json => {
            logger.json().flatten_event(true).with_span_list(false).finish().with(own).init()
        }
        true => logger.finish().with(own).init(),
        false => logger.without_time().finish().with(own).init(),
    }
}

impl Cli {
    fn read() -> Self {
        let mut words = Vec::from_iter(std::env::args_os());
        // All that follows a script's name is for the script, even if it looks like one of these flags.
        let ends_in_script = |end: &usize| {
            !words[end - 1].as_encoded_bytes().starts_with(b"-")
                && matches!(Self::try_parse_from(&words[..*end]), Ok(Self { command: Command::Submit(submit), .. }) if submit.has_script())
        };
        let flags = Vec::from_iter(words.iter().take_while(|word| *word != "--"));
        let first = flags.iter().position(|word| *word == "submit");
        if let Some(end) = first.and_then(|first| (first + 2..=flags.len()).find(ends_in_script)) {
            words.insert(end, "--".into());
        }
        Self::try_parse_from(&words).unwrap_or_else(|mut error| {
            let name = error
                .get(ContextKind::InvalidArg)
                .map(ToString::to_string)
                .filter(|_| error.kind() == ErrorKind::UnknownArgument);
            let given = name.and_then(|name| {
                words.iter().filter_map(|word| word.to_str()).find(|word| word.starts_with(&name))
            });
            if let Some(flags) = given.filter(|_| first.is_some()).and_then(heddle_slurm::as_flags)
            {
                let tip = match &flags[..] {
                    [] => "that option of sbatch's is not needed here".into(),
                    _ => format!("that is sbatch's way to write {}", flags.join(" ")),
                };
                error.remove(ContextKind::SuggestedArg);
                error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
            }
            error.exit()
        })
    }
}

fn main() -> ExitCode {
    // A script's arguments are its own, so these are not for the parser below.
    if let Some(part) =
        heddle_slurm::Part::called(std::env::args_os(), heddle_agent::SCRIPT_COMMAND)
    {
        return finish(async { Ok(part.run().await?) }, false);
    }
    let cli = Cli::read();
    let is_daemon = matches!(
        cli.command,
        Command::Up(_) | Command::Host(_) | Command::Agent(_) | Command::Relay(_)
    );
    let logs_json = is_daemon && cli.json;
    start_logging(is_daemon, logs_json);
    if is_daemon {
        daemon::hide_secrets();
    }
    finish(dispatch(cli), logs_json)
}

fn finish(work: impl Future<Output = Result<ExitCode>>, logs_json: bool) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(work);
        // A compilation or a blocked write must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error| {
        if terminal::is_broken_pipe(&error) {
            return ExitCode::from(141);
        }
        let message = format!("{error:#}");
        let lines: Vec<_> = message.trim_end().lines().map(terminal::plain).collect();
        match logs_json {
            true => tracing::error!("{message}"),
            false => terminal::tell(format_args!("error: {}", lines.join("\n"))),
        }
        ExitCode::from(if error.is::<job_options::MissingProgram>() { 127 } else { 1 })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_commands_own_help_begins_as_the_list_describes_it() {
        let (listed, mut built) = (Cli::command(), Cli::command());
        built.build();
        for (listed, built) in listed.get_subcommands().zip(built.get_subcommands()) {
            assert_eq!(listed.get_about(), built.get_about(), "{}", listed.get_name());
        }
    }
}
