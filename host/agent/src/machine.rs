//! What this machine has.

use heddle_proto::Resources;
use rustix::time::{ClockId, clock_gettime};

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The CPUs that this process may use, and the machine's memory.
pub fn detect_capacity() -> Resources {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from) as u64;
    let info = rustix::system::sysinfo();
    let memory_mib = (info.totalram * u64::from(info.mem_unit)) >> 20;
    Resources { cpu_millis: cpus * 1_000, memory_mib, ..Resources::default() }
}

/// A clock that all processes share, and that nobody can set.
pub(crate) fn millis_since_boot() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec as u64 * 1_000 + now.tv_nsec as u64 / 1_000_000
}
