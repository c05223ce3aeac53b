//! Finds, signals and collects the processes that belong to a task.

use std::{
    ffi::OsStr,
    io,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use procfs::process::{Process, Stat, all_processes};
use rustix::process::{Pid, Signal, kill_process};

/// The variable that holds [`crate::folder::Folder::tag`].
pub(crate) const TAG: &str = "HEDDLE_TASK_TAG";
/// KILL is sent again this often, for processes that were forked during the last sweep.
pub(crate) const SWEEP: Duration = Duration::from_millis(20);

/// This path still works after an upgrade has replaced the program's file.
pub(crate) const OWN_PROGRAM: &str = "/proc/self/exe";

/// A task's `oom_score_adj`, in thousandths of the limit that was reached. When its node runs short,
/// one that booked no memory goes first. At its own limit, any of it must outweigh its supervisor.
pub(crate) fn memory_kill_rank(booked_mib: u64) -> i16 {
    const SUPERVISOR_MIB: u64 = 20;
    (SUPERVISOR_MIB * 1_000).checked_div(booked_mib).map_or(1_000, |rank| rank.clamp(1, 900) as i16)
}

/// A child that has ended, with what it and the descendants that it collected used.
pub(crate) struct Reaped {
    pub(crate) pid: i32,
    pub(crate) status: ExitStatus,
    pub(crate) cpu_time: Duration,
    /// Of the largest one process, if that was larger than this one.
    pub(crate) peak_mib: Option<u64>,
}

/// The kernel starts a child's peak at its parent's, so a figure that is no higher says nothing.
fn is_above_own_peak(kib: u64) -> bool {
    /// The kernel's counts of pages are not exact.
    const SLACK_KIB: u64 = 1_024;
    // It only rises, so most children need no fresh reading.
    static OWN_KIB: AtomicU64 = AtomicU64::new(0);
    let is_above = || kib > OWN_KIB.load(Relaxed) + SLACK_KIB;
    if is_above() {
        let own = Process::myself().and_then(|own| own.status()).map(|status| status.vmhwm);
        OWN_KIB.fetch_max(own.ok().flatten().unwrap_or(0), Relaxed);
    }
    is_above()
}

/// `None` if all children are still running, and an error if there are none.
#[expect(unsafe_code, reason = "neither std nor rustix gives a child's use of resources")]
pub(crate) fn reap() -> io::Result<Option<Reaped>> {
    let (mut status, mut usage) = (0, libc::rusage::default());
    // SAFETY: Both pointers are to values of the right types, which outlive the call.
    let pid = unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage) };
    if pid < 0 {
        return Err(io::Error::last_os_error());
    }
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1_000);
    let peak_kib = usage.ru_maxrss as u64;
    Ok((pid > 0).then(|| Reaped {
        pid,
        status: ExitStatus::from_raw(status),
        cpu_time: time(usage.ru_utime) + time(usage.ru_stime),
        peak_mib: is_above_own_peak(peak_kib).then(|| peak_kib.div_ceil(1_024)),
    }))
}

/// Processes that vanish meanwhile are skipped, here and below.
fn children(process: &Process) -> impl Iterator<Item = Process> {
    let threads = process.tasks().into_iter().flatten().flatten();
    let pids = threads.flat_map(|thread| thread.children().unwrap_or_default());
    pids.flat_map(|pid| Process::new(pid as i32))
}

/// Fails on a kernel that doesn't list each process's children.
pub(crate) fn check_kernel() -> std::io::Result<()> {
    let cause = "this kernel was built without CONFIG_PROC_CHILDREN, so tasks could not be stopped";
    std::fs::read("/proc/thread-self/children").map(drop).map_err(|_| std::io::Error::other(cause))
}

/// Signals the processes and all of their descendants. Returns how many were alive to get it.
fn signal_trees(roots: impl Iterator<Item = Process>, signals: &[Signal]) -> usize {
    let (mut found, mut signalled) = (Vec::from_iter(roots), 0);
    while let Some(process) = found.pop() {
        // Its children come first, since they move to another parent when it dies.
        found.extend(children(&process));
        // A process whose first thread has exited looks dead while its other threads run on.
        let is_alive = process.stat().is_ok_and(|stat| stat.state != 'Z' || stat.num_threads > 1);
        if let Some(pid) = Pid::from_raw(process.pid).filter(|_| is_alive) {
            signalled +=
                usize::from(signals.iter().all(|&signal| kill_process(pid, signal).is_ok()));
        }
    }
    signalled
}

/// A supervisor is a subreaper, so this reaches even the task's processes that left their parents.
pub(crate) fn signal_descendants(signals: &[Signal]) {
    signal_trees(Process::myself().iter().flat_map(children), signals);
}

/// Kills what a supervisor left behind, and returns when it is gone.
/// Pass its `session` only if it died just now, since the number can be reused later.
pub(crate) fn kill_orphans(is_wanted: impl Fn(&str) -> bool, session: Option<i32>) {
    let belongs = |process: &Process| {
        let environment = process.environ().unwrap_or_default();
        let tag = environment.get(OsStr::new(TAG));
        tag.is_some_and(|tag| is_wanted(&tag.to_string_lossy()))
            || process.stat().is_ok_and(|stat: Stat| Some(stat.session) == session)
    };
    while signal_trees(
        all_processes().into_iter().flatten().flatten().filter(belongs),
        &[Signal::KILL],
    ) > 0
    {
        std::thread::sleep(SWEEP);
    }
}
