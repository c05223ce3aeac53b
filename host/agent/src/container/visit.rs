//! Passes a keeper's standard input and terminal into its container, and runs `heddle exec` there.

use std::{path::Path, pin::Pin, process::ExitCode};

use bollard::{
    errors::Error,
    exec::{CreateExecOptions, ResizeExecOptions, StartExecOptions, StartExecResults},
};
use heddle_proto::{Launch, Start, variables};
use rustix::{
    stdio::stdin,
    termios::{OptionalActions, tcgetattr, tcgetwinsize, tcsetattr},
};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    signal::unix::{SignalKind, signal},
};

use super::{Engine, copy, spec::text};

pub(super) fn has_terminal(launch: &Launch) -> bool {
    launch.console.is_some_and(|console| console.terminal.is_some())
}

pub(super) fn feed(mut input: Pin<Box<dyn AsyncWrite + Send>>) {
    // The container's own terminal does the echoing, and makes the signals.
    if let Ok(mut mode) = tcgetattr(stdin()) {
        mode.make_raw();
        let _ = tcsetattr(stdin(), OptionalActions::Now, &mode);
    }
    tokio::spawn(async move {
        let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut input).await;
        input.shutdown().await
    });
}

/// `resize` takes rows and columns.
pub(super) async fn follow_size(
    launch: &Launch,
    resize: impl AsyncFn(u16, u16) -> Result<(), Error>,
) -> ! {
    if let Some(mut changes) =
        signal(SignalKind::window_change()).ok().filter(|_| has_terminal(launch))
    {
        while let Ok(size) = tcgetwinsize(stdin()) {
            let _ = resize(size.ws_row, size.ws_col).await;
            changes.recv().await;
        }
    }
    std::future::pending().await
}

pub(super) async fn run(start: Start) -> Result<ExitCode, Error> {
    let (launch, place) = (start.launch.unwrap_or_default(), start.place.unwrap_or_default());
    let (api, tty) = (Engine::connect(Path::new(&place.engine)).await?.api, has_terminal(&launch));
    let term = variables(&launch.environment).filter(|(key, _)| *key == b"TERM").last();
    let options = CreateExecOptions {
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        tty: Some(tty),
        cmd: Some(launch.argv.iter().map(|word| text(word)).collect()),
        env: term.map(|(_, name)| vec![format!("TERM={}", text(name))]),
        ..Default::default()
    };
    let id = api.create_exec(&place.name, options).await?.id;
    let started = api.start_exec(&id, Some(StartExecOptions { tty, ..Default::default() })).await?;
    if let StartExecResults::Attached { output, input } = started {
        feed(input);
        let resize =
            async |height, width| api.resize_exec(&id, ResizeExecOptions { height, width }).await;
        tokio::select! {
            _ = copy(output) => {}
            never = follow_size(&launch, resize) => never,
        }
    }
    loop {
        // Its output can end a moment before it is seen to.
        match api.inspect_exec(&id).await? {
            state if state.running == Some(true) => tokio::time::sleep(super::PAUSE / 20).await,
            state => {
                return Ok(state
                    .exit_code
                    .and_then(|code| u8::try_from(code).ok())
                    .unwrap_or(1)
                    .into());
            }
        }
    }
}
