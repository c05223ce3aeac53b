//! Size limits. `docs/jobs.md` states them for users.

use crate::Millis;

pub const STAGES: usize = 100_000;
pub const TASKS_IN_STAGE: u32 = 100_000_000;
pub const TASKS_IN_GANG: u32 = 100_000;
pub const TASKS_WITH_HARD_DEADLINE: usize = 100_000;
/// Jobs or stages that one job or stage waits for.
pub const DEPENDENCIES: usize = 100_000;
/// Attempts at one task, whatever made it run again.
pub const ATTEMPTS: u32 = 1_000;
/// An application's requests at once, with the kinds of container that it has ever asked for.
pub const REQUESTS: usize = 10_000;
/// Containers that one request wants.
pub const ASKED: usize = 1_000_000;
/// Nodes and racks in one request, or on a blacklist.
pub const PLACES: usize = 10_000;
/// Labels, constraints or named resources in one place.
pub const ENTRIES: usize = 64;
/// Bytes in a name, a key or a value.
pub const TEXT: usize = 1_024;
/// Queues in the tree, and rules that lead to them.
pub const QUEUES: usize = 10_000;
pub const QUEUE_DEPTH: usize = 16;
/// Less would let one job start thousands of processes on each core.
pub const MIN_CPU_MILLIS: u64 = 10;
pub const CPUS: u64 = 10_000_000;
pub const MEMORY_MIB: u64 = 1 << 34;
pub const GPUS: u64 = 4_096;
/// GPUs that a node lists one by one.
pub const GPUS_DESCRIBED: usize = 256;
pub const NAMED_AMOUNT: u64 = 1 << 40;
pub const DURATION: Millis = 3_650 * crate::units::DAY;
/// Steps that one search for slots may take, which is roughly a tenth of a second.
pub const PLAN_EFFORT: u64 = 2_000_000;
