//! `heddle demo`: a throwaway cluster goes through swaps, broken policies and a crash.
//! Every figure that it prints is read back from the cluster or from the tasks' own marks.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::ffi::OsStrExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use heddle_client::Client;
use heddle_proto::{
    Command, Empty, JobSpec, JobState, ListRequest, LogsRequest, PolicyFault, Queue, Resources,
    SetPolicyRequest, Stage, TaskCounts, policy_source::Policy,
};
use tokio::process::Child;

use crate::{
    access,
    daemon::{Interruptions, spawn_tethered},
    follow, nodes, queues,
    terminal::{plain, print},
};

const NODES: [&str; 3] = ["alder", "birch", "cedar"];
const TASKS: u32 = 600;
const QUEUES: &str = "queue = [{ name = 'lab' }, { name = 'prod', weight = 2 }]";
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) async fn run(keep: bool) -> Result<()> {
    let home = tempfile::Builder::new().prefix("heddle-demo-").tempdir()?;
    let mut interruptions = Interruptions::new()?;
    let _daemons = tokio::select! {
        daemons = play(home.path()) => daemons,
        () = interruptions.next() => bail!("interrupted"),
    }?;
    if !keep {
        print(
            "`heddle demo --keep` leaves the cluster running, with all of this on its dashboard.",
        )?;
        return print(
            "To run your own: `heddle up`, and in another terminal `heddle run -- echo hello`.",
        );
    }
    print("")?;
    show_dashboard(&Client::connect(home.path()).await?).await?;
    print(format_args!(
        "   For commands, set HEDDLE_HOME={}. Ctrl-C ends it.",
        home.path().display()
    ))?;
    interruptions.next().await;
    Ok(())
}

fn spawn(home: &Path, args: &[&str]) -> Result<Child> {
    let log = File::options().create(true).append(true).open(home.join("demo.log"))?;
    Ok(spawn_tethered(home, args, log.into())?)
}

/// Asks until there is an answer. Errors count as "not yet", since the host may be restarting.
async fn until<T>(what: &str, mut look: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    loop {
        match look().await {
            Ok(Some(answer)) => return Ok(answer),
            last if began.elapsed() > PATIENCE => {
                return last?.context(format!("gave up waiting for {what}"));
            }
            _ => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

fn stage(home: &Path, name: &str, tasks: u32, script: &str) -> Stage {
    let argv = ["/bin/sh", "-c", script].map(|word| word.to_owned().into()).into();
    let cwd = home.as_os_str().as_bytes().to_vec().into();
    let command = Some(Command { argv, cwd, ..Command::default() });
    Stage { name: name.into(), tasks: Some(tasks), command, ..Stage::default() }
}

fn job(home: &Path) -> JobSpec {
    let work =
        stage(home, "work", TASKS, "sleep 0.1; echo $HEDDLE_TASK_INDEX $HEDDLE_NODE >> marks");
    let script = "cut -d' ' -f2 marks | sort | uniq -c | while read n node; do echo \"   $node ran $n\"; done";
    let summary = Stage { after: vec!["work".into()], ..stage(home, "summary", 1, script) };
    job_in("lab", vec![work, summary])
}

fn job_in(queue: &str, stages: Vec<Stage>) -> JobSpec {
    let mut environment = Vec::new();
    heddle_proto::push_variable(
        &mut environment,
        "PATH",
        std::env::var_os("PATH").unwrap_or_default().as_bytes(),
    );
    JobSpec { queue: queue.into(), stages, environment: environment.into(), ..JobSpec::default() }
}

struct Demo {
    client: Client,
    job: u64,
}

impl Demo {
    async fn tasks(&self) -> Result<TaskCounts> {
        let jobs =
            self.client.list(ListRequest { ids: vec![self.job], ..Default::default() }).await?;
        jobs.first().and_then(|job| job.tasks).context("the job has vanished")
    }

    /// Waits until more tasks have finished, to show that scheduling goes on.
    async fn show_progress(&self) -> Result<()> {
        let before = until("the host", async || self.tasks().await.map(Some)).await?.succeeded;
        let goal = (before + 40).min(TASKS.into());
        let now =
            until("tasks", async || Ok(Some(self.tasks().await?).filter(|t| t.succeeded >= goal)))
                .await?;
        print(format_args!(
            "   tasks: {} done, {} running, {} failed",
            now.succeeded, now.running, now.failed
        ))
    }

    async fn set(&self, policy: Policy, settings: &[(&str, &str)]) -> Result<()> {
        let settings = settings.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let began = Instant::now();
        let swap =
            self.client.policies().set(SetPolicyRequest { settings, ..policy.into() }).await?;
        let (swap, took) = (swap.into_inner(), began.elapsed().as_millis());
        print(format_args!("   {} replaced {}; the call took {took} ms", swap.name, swap.replaced))
    }

    /// Shows the queues once each one that has a share is using it.
    async fn show_queues(&self) -> Result<()> {
        let settled = async || {
            let all = self.client.queues().list(Empty {}).await?.into_inner().queues;
            let cpus = |amounts: &Option<Resources>| amounts.as_ref().map(|a| a.cpu_millis);
            let is_settled = |q: &Queue| q.share.is_none() || cpus(&q.share) == cpus(&q.used);
            Ok(all.iter().all(is_settled).then_some(all))
        };
        print("")?;
        queues::print_queues(&until("the shares", settled).await?)
    }

    async fn break_policy(&self, fault: &str) -> Result<()> {
        let faults = async || {
            Ok::<_, anyhow::Error>(self.client.policies().show(Empty {}).await?.into_inner().faults)
        };
        let before = faults().await?.len();
        self.set(
            Policy::Component(heddle_builtin::FAULTY.into()),
            &[("fault", fault), ("after", "3")],
        )
        .await?;
        let newest = async || {
            Ok(Some(faults().await?).filter(|all| all.len() > before).map(|all| all[0].clone()))
        };
        let PolicyFault { message, output, backtrace, fell_back_to, .. } =
            until("the fault", newest).await?;
        print(format_args!("   the host stopped it {}", plain(&message)))?;
        for line in output.iter().flat_map(|text| text.lines()) {
            print(format_args!("     it printed: {}", plain(line)))?;
        }
        if let Some(frame) = backtrace.iter().find_map(|frame| frame.split_once("!heddle_faulty::"))
        {
            print(format_args!(
                "     its backtrace leads to {}",
                plain(frame.1.split("::").next().unwrap_or_default())
            ))?;
        }
        print(format_args!("   {fell_back_to}, the last good policy, took over"))?;
        self.show_progress().await
    }
}

async fn show_dashboard(client: &Client) -> Result<()> {
    print(format_args!("   The dashboard: {}", access::sign_in_link(client).await?.url))
}

/// Gives the host and the agents, which stop when they are dropped.
async fn play(home: &Path) -> Result<Vec<Child>> {
    print("1. Start a host and three agents, each a process of its own.\n")?;
    fs::write(home.join("config.toml"), QUEUES)?;
    let mut host = spawn(home, &["host"])?;
    let client = until("the host", async || Ok(Some(Client::connect(home).await?))).await?;
    let flags = ["--cpus=4", "--memory=8G", "--gpus=0", "--engine=none", "--no-cgroups"];
    let agent = |name| spawn(home, &[&["agent", "--name", name], &flags[..]].concat());
    let mut daemons = NODES.into_iter().map(agent).collect::<Result<Vec<_>>>()?;
    let nodes = async || Ok(Some(client.nodes().await?).filter(|n| n.len() == NODES.len()));
    nodes::print_nodes(&until("the agents", nodes).await?)?;
    print("")?;
    show_dashboard(&client).await?;

    print(format_args!(
        "\n2. Submit {TASKS} tasks that each leave a mark, and a stage that counts the marks."
    ))?;
    let demo = Demo { job: client.submit(job(home)).await?.id, client };
    demo.show_progress().await?;

    print("\n3. A second team, with twice the weight, submits work. Under fifo it gets nothing.")?;
    let rival = job_in("prod", vec![stage(home, "work", 100_000, "sleep 0.1")]);
    let rival = demo.client.submit(rival).await?.id;
    demo.show_queues().await?;
    print("\n   Swap the scheduling policy, a WebAssembly component, while the tasks run.")?;
    demo.set(Policy::BuiltIn("fair".into()), &[]).await?;
    demo.show_queues().await?;

    print("\n4. Swap in a policy that panics.")?;
    demo.break_policy("trap").await?;
    print("\n5. Swap in a policy that loops for ever.")?;
    demo.break_policy("loop").await?;

    print("\n6. Kill the host with SIGKILL, and start it again.")?;
    host.kill().await?;
    daemons.push(spawn(home, &["host"])?);
    demo.show_progress().await?;

    print("\n7. Cancel the second job, wait for the first, and print its last stage's output.")?;
    demo.client.cancel(&[rival]).await?;
    demo.client.wait(&[rival]).await?;
    let (client, ids) = (&demo.client, [demo.job]);
    let ends = tokio::select! {
        ends = client.wait(&ids) => ends,
        never = follow::show_progress(client, &ids) => never,
    }?;
    ensure!(ends.iter().all(|end| end.state() == JobState::Succeeded), "the job failed: {ends:?}");
    let summary =
        LogsRequest { id: demo.job, stage: Some("summary".into()), ..LogsRequest::default() };
    follow::copy_logs(client, summary).await?;

    let marks = fs::read_to_string(home.join("marks"))?;
    let mut runs = BTreeMap::<_, u32>::new();
    marks.lines().for_each(|mark| *runs.entry(mark.split(' ').next()).or_default() += 1);
    let once = runs.values().filter(|count| **count == 1).count();
    print(format_args!("\nThe marks show that {once} of {TASKS} tasks ran exactly once."))?;
    ensure!(once == TASKS as usize, "some tasks were lost or repeated");
    Ok(daemons)
}
