//! Runs the operator's health check. While that fails, the host keeps the node drained.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{process::Command, sync::watch, time::timeout};

const PATIENCE: Duration = Duration::from_secs(60);

/// What is wrong, if anything. The error is for a program that cannot be run at all.
async fn check(program: &Path) -> Result<Option<String>, String> {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let cannot_run = |cause| format!("cannot run {}: {cause}", program.display());
    let child = command.spawn().map_err(cannot_run)?;
    let group = child.id().and_then(|id| Pid::from_raw(id as i32));
    let Ok(output) = timeout(PATIENCE, child.wait_with_output()).await else {
        group.map(|group| kill_process_group(group, Signal::KILL));
        return Ok(Some(format!("it did not end within {PATIENCE:?}")));
    };
    let output = output.map_err(cannot_run)?;
    let said = [&output.stdout, &output.stderr].into_iter().find_map(|bytes| {
        String::from_utf8_lossy(bytes)
            .lines()
            .map(str::trim)
            .rfind(|line| !line.is_empty())
            .map(String::from)
    });
    Ok((!output.status.success()).then(|| said.unwrap_or(output.status.to_string())))
}

/// It returns after the first check, so that a sick node takes no work when it joins.
pub(crate) async fn watch(
    program: Option<PathBuf>,
    every: Duration,
) -> Result<watch::Receiver<Option<String>>, String> {
    let (sender, ailment) = watch::channel(None);
    let Some(program) = program else { return Ok(ailment) };
    sender.send_replace(check(&program).await?);
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(every).await;
            let found = check(&program).await.unwrap_or_else(Some);
            sender.send_if_modified(|old| std::mem::replace(old, found.clone()) != found);
        }
    });
    Ok(ailment)
}
