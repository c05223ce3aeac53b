//! `srun` within a script: it starts a program as each task, on the job's nodes.

use std::{
    cell::OnceCell,
    ffi::OsString,
    io::{self, Write},
    os::unix::ffi::{OsStrExt, OsStringExt},
};

use clap::Parser;
use futures_util::future::try_join_all;
use heddle_proto::{Empty, Exec, Step, frame::Content, push_variable};
use rustix::process::Signal;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
};

use crate::{
    Layout, first_line,
    steps::{Size, Wish},
    values::{self, Gpus, Parsed},
    variables::{self, MEMBERS, STEPS},
    wire::{INPUT_WINDOW, next_chunk},
};

const PASSED_ON: [Signal; 5] = [Signal::TERM, Signal::INT, Signal::HUP, Signal::USR1, Signal::USR2];

#[derive(Parser)]
#[command(
    no_binary_name = true,
    args_override_self = true,
    disable_help_flag = true,
    rename_all = "kebab-case"
)]
struct Srun {
    #[arg(long, short = 'n', value_parser = values::count)]
    ntasks: Option<u32>,
    #[arg(long, short = 'N', value_parser = values::nodes)]
    nodes: Option<u32>,
    #[arg(long, alias = "tasks-per-node", value_parser = values::count)]
    ntasks_per_node: Option<u32>,
    #[arg(long, short = 'w', value_delimiter = ',')]
    nodelist: Vec<String>,
    #[arg(long, short = 'c', value_parser = values::count)]
    cpus_per_task: Option<u32>,
    #[arg(long, value_parser = values::gpus)]
    gpus_per_task: Option<Gpus>,
    #[arg(long, value_parser = values::resource)]
    gres: Option<(String, Gpus)>,
    #[arg(long, short = 'l')]
    label: bool,
    #[arg(long, short = 'K', num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    kill_on_bad_exit: Option<u8>,
    #[arg(long, short = 'G', value_parser = values::gpus)]
    gpus: Option<Gpus>,
    #[arg(long)]
    overlap: bool,
    /// The rest change no result here.
    #[arg(long, short = 'u', aliases = ["exact", "exclusive", "quiet"])]
    unbuffered: bool,
    #[arg(long, aliases = ["cpu_bind", "hint", "jobid", "job-name", "mem", "mem-per-cpu"])]
    cpu_bind: Option<String>,
    #[arg(long, value_parser = ["none"])]
    mpi: Option<String>,
    #[arg(long, value_parser = ["ALL"])]
    export: Option<String>,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Srun {
    fn wish(&self, layout: &Layout, names: &[String]) -> Parsed<Wish> {
        if self.gres.as_ref().is_some_and(|(name, _)| name != "gpu") {
            return Err("--gres can share out only GPUs".into());
        }
        let position = |name: &String| {
            names
                .iter()
                .position(|own| own == name)
                .ok_or(format!("{name} is not one of the job's nodes"))
        };
        let mut nodes = self.nodelist.iter().map(position).collect::<Parsed<Vec<_>>>()?;
        if nodes.is_empty() {
            nodes.extend(0..names.len());
        }
        let count = self.nodes.unwrap_or(nodes.len() as u32);
        let each =
            self.ntasks_per_node.or(layout.tasks_per_node.filter(|_| layout.tasks.is_none()));
        let tasks = self.ntasks.or(each.map(|each| each * count)).or(layout.tasks).unwrap_or(count);
        if count as usize > nodes.len()
            || self.ntasks_per_node.is_some_and(|most| tasks.div_ceil(count) > most)
        {
            return Err("that needs more nodes than the job has".into());
        }
        let count = count.min(tasks);
        let by_node = self.gres.as_ref().map(|(_, gpus)| gpus.count);
        let by_node = by_node.or(self.gpus.as_ref().map(|gpus| gpus.count.div_ceil(count)));
        let by_task = self.gpus_per_task.as_ref().map(|gpus| gpus.count);
        Ok(Wish {
            among: nodes,
            nodes: count,
            tasks,
            cpus_per_task: self
                .cpus_per_task
                .unwrap_or((variables::number("SLURM_CPUS_PER_TASK") as u32).max(1)),
            gpus_per_task: by_task
                .or(layout.gpus_per_task.filter(|_| by_node.is_none()))
                .unwrap_or(0),
            gpus_per_node: by_node.unwrap_or(0),
        })
    }
}

/// What `srun` would refuse in these arguments, whatever their variables came to hold.
pub(crate) fn unknown_option(arguments: &[String]) -> Option<String> {
    let error = Srun::try_parse_from(arguments).err()?;
    (error.kind() == clap::error::ErrorKind::UnknownArgument).then(|| first_line(&error))
}

/// Writes a task's stream, with its rank before each line if asked.
fn write(
    mut to: impl Write,
    data: &[u8],
    label: Option<usize>,
    is_new_line: &mut bool,
) -> io::Result<()> {
    let Some(rank) = label else { return to.write_all(data).and_then(|()| to.flush()) };
    let mut text = Vec::new();
    for line in data.split_inclusive(|&byte| byte == b'\n') {
        if std::mem::replace(is_new_line, line.ends_with(b"\n")) {
            write!(text, "{rank}: ")?;
        }
        text.extend(line);
    }
    to.write_all(&text).and_then(|()| to.flush())
}

async fn broadcast(tasks: &[mpsc::Sender<Content>], content: Content) {
    for task in tasks {
        let _ = task.send(content.clone()).await;
    }
}

pub(crate) async fn run(layout: Layout, arguments: Vec<OsString>) -> io::Result<i32> {
    let refuse = |cause: String| io::Error::other(format!("srun: {cause}"));
    let options = Srun::try_parse_from(arguments).map_err(|error| refuse(first_line(&error)))?;
    let (names, members) = (variables::list("SLURM_JOB_NODELIST"), variables::list(MEMBERS));
    let wish = options.wish(&layout, &names).map_err(refuse)?;
    let size = Size {
        cpus: (variables::number("SLURM_CPUS_ON_NODE") as u32)
            .max(layout.task_count().div_ceil(layout.nodes)),
        gpus: variables::number("SLURM_GPUS_ON_NODE") as u32,
    };
    let too_large = || {
        refuse(format!(
            "that needs more than the {} CPUs and {} GPUs that the job has on each node",
            size.cpus, size.gpus
        ))
    };
    let (mut places, mut _booking) = (wish.fit(size, &[]).ok_or_else(too_large)?, None);
    if !options.overlap {
        let (own, file) = wish.book(size, variables::text(STEPS).as_ref())?;
        (places, _booking) = (own, Some(file));
    }
    let mut shared = Vec::new();
    std::env::vars_os()
        .for_each(|(key, value)| push_variable(&mut shared, key.as_bytes(), value.as_bytes()));
    let step_nodes = Vec::from_iter(places.iter().map(|place| &*names[place.node])).join(",");
    let each = variables::counts(places.iter().map(|place| place.tasks));
    let of_step = [
        ("NTASKS NPROCS STEP_NUM_TASKS", wish.tasks.to_string()),
        ("NNODES STEP_NUM_NODES", places.len().to_string()),
        ("TASKS_PER_NODE STEP_TASKS_PER_NODE", each),
        ("STEP_NODELIST", step_nodes),
        ("STEP_ID STEPID", std::process::id().to_string()),
    ];
    for (keys, value) in of_step
        .into_iter()
        .chain(options.cpus_per_task.map(|count| ("CPUS_PER_TASK", count.to_string())))
    {
        keys.split(' ').for_each(|key| push_variable(&mut shared, format!("SLURM_{key}"), &value));
    }
    let argv = Vec::from_iter(options.command.iter().map(|word| word.clone().into_vec().into()));
    let cwd = bytes::Bytes::from(std::env::current_dir()?.into_os_string().into_vec());
    let signals =
        PASSED_ON.iter().map(|&own| Ok((own, signal(SignalKind::from_raw(own.as_raw()))?)));
    let signals = signals.collect::<io::Result<Vec<_>>>()?;

    let tasks = places
        .iter()
        .enumerate()
        .flat_map(|(place, own)| (0..own.tasks).map(move |local| (place, own.node, local)));
    let start = async |(rank, (place, node, local_rank)): (usize, (usize, usize, u32))| {
        let mut environment = shared.clone();
        for (key, value) in [
            ("SLURM_PROCID", rank),
            ("SLURM_LOCALID", local_rank as usize),
            ("SLURM_NODEID", place),
        ] {
            push_variable(&mut environment, key, value.to_string());
        }
        push_variable(&mut environment, "SLURMD_NODENAME", &names[node]);
        let exec =
            Some(Exec { argv: argv.clone(), environment: environment.into(), terminal: None });
        let wire = layout.identity.dial(members.get(node).map_or("", |address| address)).await;
        let wire =
            wire.map_err(|cause| refuse(format!("cannot reach {}: {cause}", names[node])))?;
        let gpus = match (wish.gpus_per_task as usize, wish.gpus_per_node) {
            (0, 0) if options.gres.is_none() && options.gpus.is_none() => (0..size.gpus).collect(),
            (0, _) => places[place].gpus.clone(),
            (each, _) => places[place].gpus[local_rank as usize * each..][..each].into(),
        };
        let _ = wire.to.send(Content::Step(Step { exec, cwd: cwd.clone(), gpus })).await;
        Ok::<_, io::Error>((wire.to, (rank, wire.from)))
    };
    let (senders, receivers): (Vec<_>, Vec<_>) =
        try_join_all(tasks.enumerate().map(start)).await?.into_iter().unzip();
    for (own, mut arrivals) in signals {
        let senders = senders.clone();
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() {
                broadcast(&senders, Content::Signal(own.as_raw())).await;
            }
        });
    }
    let readers = senders.clone();
    let (counts, mut taken): (Vec<_>, Vec<_>) = senders.iter().map(|_| watch::channel(0)).unzip();
    tokio::spawn(async move {
        let (mut stdin, mut sent) = (tokio::io::stdin(), 0);
        while let Some(data) = next_chunk(&mut stdin).await {
            broadcast(&readers, Content::Data(data)).await;
            sent += 1;
            for count in &mut taken {
                // It fails once that task has ended.
                let _ = count.wait_for(|count| sent < count + INPUT_WINDOW).await;
            }
        }
        broadcast(&readers, Content::End(Empty {})).await;
    });
    let first_failure = OnceCell::new();
    let attend = async |((rank, mut from), taken): (
        (usize, mpsc::Receiver<Content>),
        watch::Sender<usize>,
    )| {
        let (label, mut is_new_line) = (options.label.then_some(rank), [true; 2]);
        let (status, complaint) = loop {
            match from.recv().await {
                Some(Content::Data(data)) => {
                    write(io::stdout(), &data, label, &mut is_new_line[0])?
                }
                Some(Content::ErrorData(data)) => {
                    write(io::stderr(), &data, label, &mut is_new_line[1])?
                }
                Some(Content::Taken(_)) => taken.send_modify(|count| *count += 1),
                Some(Content::Exit(0)) => return Ok(0),
                Some(Content::Exit(status)) => {
                    break (status, format!("exited with status {status}"));
                }
                Some(Content::Failure(cause)) => {
                    break (127, format!("cannot run {}: {cause}", options.command[0].display()));
                }
                _ => break (1, "was cut off".into()),
            }
        };
        writeln!(io::stderr(), "srun: task {rank} {complaint}")?;
        if options.kill_on_bad_exit > Some(0) {
            first_failure.get_or_init(|| status);
            broadcast(&senders, Content::Signal(Signal::KILL.as_raw())).await;
        }
        Ok::<_, io::Error>(status)
    };
    let statuses = try_join_all(receivers.into_iter().zip(counts).map(attend)).await?;
    // The kills that follow a failure must not hide it.
    Ok(first_failure.get().or(statuses.iter().max()).copied().unwrap_or(0))
}
