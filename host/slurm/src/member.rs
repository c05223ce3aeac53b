//! A job's process on one of its nodes. Each starts tasks for `srun`, and the first also runs the script.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    io,
    net::Ipv4Addr,
    os::unix::ffi::OsStrExt,
    process::Stdio,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use heddle_proto::{Step, frame::Content, program::shell_status};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::{
    io::{AsyncRead, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    process::{Child, Command},
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Layout,
    variables::{self, MEMBERS, STEPS},
    wire::{INPUT_WINDOW, Wire, next_chunk},
};

const PATIENCE: Duration = Duration::from_secs(600);
const GREETING_PATIENCE: Duration = Duration::from_secs(10);
const LOOK_AGAIN: Duration = Duration::from_millis(20);
/// Under `#!/bin/bash -l`, the profile may reset `PATH`. Bash reads this next, and then the user's own.
const AFTER_PROFILE: &str = r#"
case :$PATH: in *":${BASH_ENV%/*}:"*) ;; *) PATH=${BASH_ENV%/*}:$PATH ;; esac
BASH_ENV=$HEDDLE_BASH_ENV
if [ -f "$BASH_ENV" ]; then . "$BASH_ENV"; fi
"#;

struct Member {
    layout: Layout,
    /// The script and the tasks, for as long as each has not been collected.
    script: Cell<Option<Pid>>,
    tasks: RefCell<Vec<Pid>>,
    /// The other members, by rank, each with its port.
    joined: RefCell<BTreeMap<u64, (u16, Wire)>>,
    is_stopping: Cell<bool>,
}

fn pid_of(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()? as i32)
}

fn task_command(step: &Step) -> Command {
    let (exec, bytes) = (step.exec.clone().unwrap_or_default(), OsStr::from_bytes);
    let mut command = Command::new(exec.argv.first().map_or("".as_ref(), |program| bytes(program)));
    let given =
        heddle_proto::variables(&exec.environment).map(|(key, value)| (bytes(key), bytes(value)));
    command.args(exec.argv.iter().skip(1).map(|word| bytes(word))).env_clear().envs(given);
    command.envs(std::env::vars_os().filter(|(key, _)| variables::is_nodes_own(key)));
    let all = variables::list("CUDA_VISIBLE_DEVICES");
    let own = Vec::from_iter(step.gpus.iter().filter_map(|&gpu| all.get(gpu as usize).cloned()));
    command.env("CUDA_VISIBLE_DEVICES", own.join(","));
    command.current_dir(bytes(&step.cwd)).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

async fn copy(
    from: Option<impl AsyncRead + Unpin>,
    to: &mpsc::Sender<Content>,
    wrap: fn(bytes::Bytes) -> Content,
) {
    let Some(mut from) = from else { return };
    while let Some(data) = next_chunk(&mut from).await {
        let _ = to.send(wrap(data)).await;
    }
}

impl Member {
    fn signal_task(&self, pid: Option<Pid>, signal: Option<Signal>) {
        // When the job is stopped, every process has had its TERM already.
        let signal = signal.filter(|&signal| signal != Signal::TERM || !self.is_stopping.get());
        let pid = pid.filter(|pid| self.tasks.borrow().contains(pid));
        pid.zip(signal).map(|(pid, signal)| kill_process_group(pid, signal));
    }

    async fn run_task(&self, step: Step, Wire { to, mut from }: Wire) {
        let mut child = match task_command(&step).spawn() {
            Ok(child) => child,
            Err(cause) => return drop(to.send(Content::Failure(cause.to_string())).await),
        };
        let (pid, stdin) = (pid_of(&child), child.stdin.take());
        self.tasks.borrow_mut().extend(pid);
        let (input, mut unwritten) = mpsc::channel::<bytes::Bytes>(INPUT_WINDOW);
        let feed = async {
            if let Some(mut stdin) = stdin {
                while let Some(data) = unwritten.recv().await {
                    let _ = stdin.write_all(&data).await;
                    let _ = to.send(Content::Taken(data.len() as u64)).await;
                }
            }
            std::future::pending().await
        };
        let obey = async {
            let mut input = Some(input);
            while let Some(content) = from.recv().await {
                match (content, &input) {
                    (Content::Data(data), Some(input)) => _ = input.send(data).await,
                    (Content::End(_), _) => input = None,
                    (Content::Signal(number), _) => {
                        self.signal_task(pid, Signal::from_named_raw(number))
                    }
                    _ => {}
                }
            }
            self.signal_task(pid, Some(Signal::TERM));
            std::future::pending().await
        };
        let (stdout, stderr) = (
            copy(child.stdout.take(), &to, Content::Data),
            copy(child.stderr.take(), &to, Content::ErrorData),
        );
        let wait = async {
            let status = child.wait().await.map_or(1, shell_status);
            // As in Slurm, what it left behind goes with it, and so cannot keep its output open.
            pid.filter(|_| !self.is_stopping.get())
                .map(|pid| kill_process_group(pid, Signal::KILL));
            self.tasks.borrow_mut().retain(|other| Some(*other) != pid);
            status
        };
        let status = tokio::select! {
            (status, (), ()) = async { tokio::join!(wait, stdout, stderr) } => status,
            never = obey => never,
            never = feed => never,
        };
        let _ = to.send(Content::Exit(status)).await;
    }

    async fn receive(&self, tls: &TlsAcceptor, stream: TcpStream) -> Option<()> {
        stream.set_nodelay(true).ok()?;
        let mut wire = Wire::over(timeout(GREETING_PATIENCE, tls.accept(stream)).await.ok()?.ok()?);
        match wire.from.recv().await? {
            Content::Step(step) => self.run_task(step, wire).await,
            Content::Request(who) => {
                _ = self.joined.borrow_mut().insert(who >> 16, (who as u16, wire))
            }
            _ => {}
        }
        Some(())
    }

    async fn serve(&self, listener: &TcpListener) -> io::Result<i32> {
        let (tls, mut guests) = (self.layout.identity.acceptor()?, FuturesUnordered::new());
        loop {
            tokio::select! {
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => guests.push(self.receive(&tls, stream)),
                    Err(_) => sleep(LOOK_AGAIN).await,
                },
                Some(_) = guests.next() => {}
            }
        }
    }

    fn warn(&self) {
        let Some(signal) = self.layout.signal.and_then(Signal::from_named_raw) else { return };
        let warned = if self.layout.warns_steps {
            self.tasks.borrow().clone()
        } else {
            Vec::from_iter(self.script.get())
        };
        warned.into_iter().for_each(|pid| _ = kill_process(pid, signal));
    }

    /// Waits until it holds. Returns false if the job is stopped first.
    async fn until(&self, mut holds: impl AsyncFnMut() -> bool) -> io::Result<bool> {
        let wait = async {
            while !self.is_stopping.get() && !holds().await {
                sleep(LOOK_AGAIN).await;
            }
        };
        timeout(PATIENCE, wait).await.map_err(|_| {
            io::Error::other("the job's nodes cannot reach each other; see --address")
        })?;
        Ok(!self.is_stopping.get())
    }

    async fn follow(&self, rank: u64, port: u16) -> io::Result<i32> {
        let (first, mut wire) = (
            format!("{}:{}", variables::text("MASTER_ADDR"), variables::text("MASTER_PORT")),
            None,
        );
        let reach = async || {
            wire = self.layout.identity.dial(&first).await.ok();
            wire.is_some()
        };
        self.until(reach).await?;
        if let Some(mut wire) = wire {
            let _ = wire.to.send(Content::Request(rank << 16 | u64::from(port))).await;
            wire.from.recv().await;
        }
        Ok(0)
    }

    async fn lead(&self, script: Vec<OsString>, port: u16) -> io::Result<i32> {
        let is_alone = self.layout.nodes == 1;
        let nodes = variables::list(if is_alone { "HEDDLE_NODE" } else { "HEDDLE_NODE_LIST" });
        if nodes.len() != self.layout.nodes as usize {
            return Err(io::Error::other(
                "the job has more nodes than a script's list of them can hold",
            ));
        }
        if !self.until(async || self.joined.borrow().len() + 1 >= nodes.len()).await? {
            return Ok(1);
        }
        let ports = Vec::from_iter(
            [port].into_iter().chain(self.joined.borrow().values().map(|(port, _)| *port)),
        );
        let members = nodes
            .iter()
            .zip(ports)
            .map(|(node, port)| format!("{}:{port}", if is_alone { "127.0.0.1" } else { node }));
        // Both lead to this very program, wherever it is installed.
        let tools = tempfile::Builder::new().prefix("heddle-slurm-").tempdir_in("/tmp")?;
        for name in ["srun", "scontrol"] {
            std::os::unix::fs::symlink(
                format!("/proc/{}/exe", std::process::id()),
                tools.path().join(name),
            )?;
        }
        std::fs::write(tools.path().join("env"), AFTER_PROFILE)?;
        let path = std::env::var("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
        let (program, arguments) = script.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| variables::is_stale(name, &self.layout))
        {
            command.env_remove(name);
        }
        command.args(arguments).envs(variables::of_script(&self.layout, &nodes)).process_group(0);
        command
            .env(MEMBERS, Vec::from_iter(members).join(","))
            .env(STEPS, tools.path().join("steps"))
            .env("HEDDLE_BASH_ENV", variables::text("BASH_ENV"))
            .env("BASH_ENV", tools.path().join("env"))
            .env("PATH", format!("{}:{path}", tools.path().display()));
        let cannot_run = |cause| {
            io::Error::other(format!(
                "cannot run the script; is the interpreter on its #! line on this node? {cause}"
            ))
        };
        let mut child = command.spawn().map_err(cannot_run)?;
        self.script.set(pid_of(&child));
        let status = child.wait().await;
        self.script.set(None);
        status.map(shell_status)
    }
}

pub(crate) async fn run(layout: Layout, script: Vec<OsString>) -> io::Result<i32> {
    let (mut terms, mut warnings) =
        (signal(SignalKind::terminate())?, signal(SignalKind::user_defined1())?);
    let rank = if layout.nodes > 1 { variables::number("RANK") } else { 0 };
    let listener = match (layout.nodes, rank) {
        (1, _) => TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?,
        (_, 0) => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, variables::number("MASTER_PORT") as u16))
                .await?
        }
        _ => TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).await?,
    };
    let (port, (script_pid, tasks, joined, is_stopping)) =
        (listener.local_addr()?.port(), Default::default());
    let member = Member { layout, script: script_pid, tasks, joined, is_stopping };
    let work = async {
        let status = if rank == 0 {
            member.lead(script, port).await
        } else {
            member.follow(rank, port).await
        };
        // Tasks that are saving their state must keep their pipes.
        sleep(Duration::ZERO).await;
        while member.is_stopping.get() && !member.tasks.borrow().is_empty() {
            sleep(LOOK_AGAIN).await;
        }
        if member.is_stopping.get() {
            // For their last output to reach `srun`.
            sleep(5 * LOOK_AGAIN).await;
        }
        status
    };
    let listen = async {
        loop {
            tokio::select! {
                _ = terms.recv() => member.is_stopping.set(true),
                _ = warnings.recv() => member.warn(),
            }
        }
    };
    tokio::select! {
        biased;
        never = listen => never,
        failure = member.serve(&listener) => failure,
        status = work => status,
    }
}
