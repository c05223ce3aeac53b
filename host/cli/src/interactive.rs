//! Staying with a running task: the console of `heddle run`, and `heddle exec`.

use std::{
    cell::RefCell,
    ffi::OsString,
    io::{self, IsTerminal},
    os::unix::ffi::{OsStrExt, OsStringExt},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use clap::Args;
use heddle_client::{Client, Error, Tunnel};
use heddle_proto::{Empty, Exec, Opening, frame::Content, opening::Purpose, push_variable};
use tokio::{
    io::AsyncWriteExt,
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use crate::{
    connect,
    keyboard::{self, RawMode, Unconfirmed},
};

const RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Input {
    /// Nothing is read before there is a task to give it to.
    source: Option<mpsc::Receiver<io::Result<Bytes>>>,
    /// Only a console that is no terminal confirms what it has taken.
    sent: Option<RefCell<Unconfirmed>>,
}

/// Gives the tunnel's last word, or `None` if it broke.
async fn converse(
    Tunnel { to, mut from, taken }: Tunnel,
    input: &mut Input,
    is_terminal: bool,
) -> Result<Option<Content>> {
    let _raw = is_terminal.then(RawMode::enter);
    let (source, sent) =
        (input.source.get_or_insert_with(keyboard::read_input), input.sent.as_ref());
    let confirm = |taken| sent.into_iter().for_each(|sent| sent.borrow_mut().confirm(taken));
    let send = async |data: Bytes| {
        let _ = to
            .send(if data.is_empty() { Content::End(Empty {}) } else { Content::Data(data) }.into())
            .await;
    };
    confirm(taken);
    let inward = async {
        let again = sent.map(|sent| sent.borrow().chunks.clone());
        for data in again.unwrap_or_default() {
            send(data).await;
        }
        while let Some(data) = source.recv().await {
            let data = data.context("cannot read standard input")?;
            sent.inspect(|sent| sent.borrow_mut().chunks.push_back(data.clone()));
            send(data).await;
        }
        std::future::pending().await
    };
    let sizes = async {
        let mut changes = signal(SignalKind::window_change())?;
        loop {
            let _ = to.send(Content::Size(keyboard::window_size()).into()).await;
            changes.recv().await;
        }
    };
    let outward = async {
        let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
        loop {
            match from.message().await.ok().flatten().and_then(|frame| frame.content) {
                Some(Content::Data(data)) => {
                    stdout.write_all(&data).await.and(stdout.flush().await)?
                }
                Some(Content::ErrorData(data)) => {
                    stderr.write_all(&data).await.and(stderr.flush().await)?
                }
                Some(Content::Taken(taken)) => confirm(taken),
                last => return Ok(last),
            }
        }
    };
    tokio::select! {
        failure = inward => failure,
        failure = sizes, if is_terminal => failure,
        last = outward => last,
    }
}

/// Feeds the job's task until it has had all of its input, or has ended. It rides out restarts.
pub(crate) async fn attend(client: &Client, job: u64, is_terminal: bool) -> Result<()> {
    let mut input = Input { sent: (!is_terminal).then(RefCell::default), ..Input::default() };
    let opening = Opening { job, purpose: Some(Purpose::Console(Empty {})), ..Opening::default() };
    let mut pause = Duration::ZERO;
    loop {
        match client.tunnel(opening.clone()).await {
            Ok(Some(tunnel)) => {
                pause = Duration::ZERO;
                if converse(tunnel, &mut input, is_terminal).await?.is_some() {
                    return Ok(());
                }
            }
            Ok(None) => return Ok(()),
            Err(Error::Disconnected(_) | Error::Unavailable(_) | Error::Node(_)) => {}
            Err(refusal) => return Err(refusal.into()),
        }
        tokio::time::sleep(pause).await;
        pause = (pause * 2).clamp(RETRY / 20, RETRY);
    }
}

// One running task. A doc comment would replace its commands' help.
#[derive(Args)]
pub(crate) struct Target {
    id: u64,
    /// A task of this stage
    #[arg(long)]
    stage: Option<String>,
    /// This task [default: the first that is running]
    #[arg(long, value_name = "N")]
    task: Option<u32>,
}

impl Target {
    pub(crate) fn opening(&self, purpose: Purpose) -> Opening {
        Opening { job: self.id, stage: self.stage.clone(), task: self.task, purpose: Some(purpose) }
    }
}

#[derive(Args)]
pub(crate) struct ExecCommand {
    #[command(flatten)]
    target: Target,
    /// Give it a terminal [default: if standard input and output are one]
    #[arg(long)]
    pty: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl ExecCommand {
    pub(crate) async fn run(self) -> Result<ExitCode> {
        let is_terminal = self.pty || (io::stdin().is_terminal() && io::stdout().is_terminal());
        let mut environment = Vec::new();
        if let Some(kind) = std::env::var_os("TERM").filter(|_| is_terminal) {
            push_variable(&mut environment, "TERM", kind.as_bytes());
        }
        let exec = Exec {
            argv: self.command.into_iter().map(|word| word.into_vec().into()).collect(),
            environment: environment.into(),
            terminal: is_terminal.then(keyboard::window_size),
        };
        let tunnel = connect().await?.tunnel(self.target.opening(Purpose::Exec(exec))).await?;
        match converse(tunnel.context("the job has ended")?, &mut Input::default(), is_terminal)
            .await?
        {
            Some(Content::Exit(status)) => Ok(u8::try_from(status).unwrap_or(1).into()),
            _ => bail!("lost the connection to the task, which hangs the program up"),
        }
    }
}
