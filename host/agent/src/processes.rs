//! Finds and signals the processes that belong to a task. Only slow paths come here.

use std::{collections::HashMap, ffi::OsStr};

use procfs::process::{Process, Stat};
use rustix::process::{Pid, Signal, kill_process};

/// The variable that holds [`crate::folder::Folder::tag`].
pub(crate) const TAG: &str = "HEDDLE_TASK_TAG";

/// Signals each live process that `is_root` picks, and all of their descendants.
/// Returns how many got the signal.
fn signal_trees(signal: Signal, is_root: impl Fn(&Process, &Stat) -> bool) -> usize {
    let mut found = Vec::new();
    let mut children: HashMap<i32, Vec<(i32, bool)>> = HashMap::new();
    // Processes that vanish during the scan are skipped.
    for process in procfs::process::all_processes().into_iter().flatten().flatten() {
        let Ok(stat) = process.stat() else { continue };
        // A process whose first thread has exited looks dead while its other threads run on.
        let entry = (stat.pid, stat.state != 'Z' || stat.num_threads > 1);
        if is_root(&process, &stat) {
            found.push(entry);
        } else {
            children.entry(stat.ppid).or_default().push(entry);
        }
    }
    let mut signalled = 0;
    while let Some((pid, is_alive)) = found.pop() {
        found.extend(children.remove(&pid).unwrap_or_default());
        if let Some(pid) = Pid::from_raw(pid).filter(|_| is_alive) {
            signalled += usize::from(kill_process(pid, signal).is_ok());
        }
    }
    signalled
}

/// A supervisor is a subreaper, so this reaches even the task's processes that left their parents.
pub(crate) fn signal_descendants(signal: Signal) {
    let own = std::process::id() as i32;
    signal_trees(signal, |_, stat| stat.ppid == own);
}

/// Kills what a dead supervisor left behind, and returns how many processes that was.
/// Pass its `session` only if it died just now, since the number can be reused later.
pub(crate) fn kill_orphans(tag: &str, session: Option<i32>) -> usize {
    signal_trees(Signal::KILL, |process, stat| {
        let is_tagged = |environment: HashMap<_, std::ffi::OsString>| {
            environment.get(OsStr::new(TAG)).is_some_and(|value| value == tag)
        };
        Some(stat.session) == session || process.environ().is_ok_and(is_tagged)
    })
}
