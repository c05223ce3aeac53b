//! The node agent. It knows the protocol and nothing of the scheduler.
//!
//! Tasks belong to supervisors, small processes that outlive the agent. Each keeps a record of its
//! attempt in a file, so an agent that starts again can tell the host exactly what ran.

mod area;
mod brake;
mod cgroup;
mod container;
mod devices;
mod folder;
mod health;
mod link;
mod machine;
mod node;
mod output;
mod processes;
mod progress;
mod record;
mod slot;
mod slots;
mod staging;
mod supervisor;
mod tunnel;
mod users;

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    time::Duration,
};

pub use container::contain;
use heddle_proto::{member::Member, token::Ticket};
pub use supervisor::supervise;

/// The hidden command that the agent runs its own program with, to reach [`supervise`].
pub const SUPERVISE_COMMAND: &str = "supervise";

/// The same for [`contain`].
pub const CONTAIN_COMMAND: &str = "contain";

/// The same for running a batch script, whose path follows.
pub const SCRIPT_COMMAND: &str = "script";

/// `heddle agent --help` describes these. What is `None` is detected.
#[derive(Clone)]
pub struct Options {
    pub name: String,
    pub address: String,
    pub rack: String,
    pub labels: BTreeMap<String, String>,
    pub cpu_millis: Option<u64>,
    pub memory_mib: Option<u64>,
    pub resources: BTreeMap<String, u64>,
    /// Resources with addresses. One named `gpu` takes the place of those that the driver has.
    pub devices: Vec<(String, Vec<String>)>,
    pub discover: Vec<PathBuf>,
    /// What is assumed where the driver does not say.
    pub plain_gpu: heddle_proto::Gpu,
    pub gpu_indices: bool,
    pub gpu_rest: Duration,
    pub engine: Option<String>,
    pub max_processes: u64,
    pub use_cgroups: bool,
    pub max_log_bytes: u64,
    pub keep_logs: Duration,
    pub health: Option<PathBuf>,
    pub health_every: Duration,
    pub any_user: bool,
    pub allow_root: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error(
        "{0:?} cannot name a node; use up to 200 letters, digits, dots, dashes and underscores"
    )]
    BadName(String),
    #[error("an agent named {0:?} is already running here; give this one another --name")]
    AlreadyRunning(String),
    #[error("cannot use the agent's folder, {folder}: {cause}")]
    Folder { folder: String, cause: io::Error },
    #[error(transparent)]
    Machine(io::Error),
    #[error("cannot list the devices: {0}")]
    Devices(String),
    #[error("--health: {0}")]
    Health(String),
    #[error("the host refused this agent: {0}")]
    Refused(String),
}

/// Serves the cluster that it has joined or is invited to, or else the host in `home`, for good.
/// Dropping the future leaves running tasks alone.
pub async fn run(
    home: &Path,
    options: Options,
    invitation: Option<Ticket>,
) -> Result<!, AgentError> {
    processes::check_kernel().map_err(AgentError::Machine)?;
    let folder = folder::Folder::open(home, &options.name)?;
    let member = Member::open(&folder.root, &options.name, false, invitation)
        .map_err(|cause| folder.error(cause))?;
    let users = users::Users::new(&options, member.is_some()).await.map_err(AgentError::Machine)?;
    let slots = slots::Slots::recover(folder.clone()).await.map_err(|cause| folder.error(cause))?;
    let has_tasks = slots.running().next().is_some();
    let node = node::Node::survey(options, users, folder.clone(), has_tasks).await?;
    let stager = staging::Stager::new(folder.files_area().map_err(|cause| folder.error(cause))?);
    let home = std::path::absolute(home).map_err(|cause| folder.error(cause))?;
    link::Link::new(&home, member, node, folder, slots, stager).run().await
}
