//! What this machine has.

use rustix::time::{ClockId, clock_gettime};

use crate::cgroup;

/// The least and the most that is kept for the system.
const RESERVE_MIB: (u64, u64) = (512, 8_192);

/// Those that this process may use.
pub(crate) fn cpu_millis() -> u64 {
    std::thread::available_parallelism().map_or(1, usize::from) as u64 * 1_000
}

/// The machine's, or less if the agent's cgroup has a limit.
pub(crate) fn memory_mib() -> u64 {
    let info = rustix::system::sysinfo();
    ((info.totalram * u64::from(info.mem_unit)) >> 20)
        .min(cgroup::memory_limit_mib().unwrap_or(u64::MAX))
}

/// What the node offers, and the cap on all of its tasks together. The cap is a little higher, for
/// supervisors, and always leaves some for the system.
pub(crate) fn memory_for_tasks(asked: Option<u64>) -> (u64, u64) {
    let all = memory_mib();
    let reserve = (all / 20).clamp(RESERVE_MIB.0, RESERVE_MIB.1).min(all / 2);
    let offered = asked.unwrap_or(all - reserve);
    let cap = if offered == 0 { all } else { offered + offered / 100 + 16 };
    (offered, cap.min(all - reserve / 2))
}

/// A clock that all processes share, and that nobody can set.
pub(crate) fn millis_since_boot() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1_000 + now.tv_nsec as u64 / 1_000_000
}
