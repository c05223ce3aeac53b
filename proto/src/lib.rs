//! Heddle's protocol, `heddle.v1`, and the conventions that both of its ends share.

pub mod account;
pub mod client_token;
mod codec;
pub mod folder;
mod indices;
mod json;
pub mod member;
pub mod program;
pub mod route;
pub mod socket;
pub mod tls;
pub mod token;
pub mod tunnel;

#[allow(clippy::large_enum_variant, reason = "generated")]
mod generated {
    tonic::include_proto!("heddle.v1");
}

pub use generated::*;
pub use indices::Indices;

/// Both ends of a connection must agree on this. Their releases may differ.
pub const PROTOCOL: u32 = 1;
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The label of a node that can run containers. Its value is one of [`ENGINES`].
pub const ENGINE_LABEL: &str = "container-engine";
pub const ENGINES: [&str; 2] = ["docker", "podman"];
/// How much of a failed task's output the host keeps.
pub const LAST_OUTPUT_BYTES: usize = 1_024;
/// The most that one command's staged files may come to, and the size of the parts that they travel in.
pub const MAX_STAGED_BYTES: u64 = 256 << 20;
pub const FILE_PART_BYTES: u64 = 1 << 20;
/// The variable that holds an application master's credential, and the header that carries it.
pub const MASTER_VARIABLE: &str = "HEDDLE_MASTER";
pub const MASTER_HEADER: &str = "heddle-master";
/// What [`NodeFilter::state`] may be.
pub const NODE_STATES: [&str; 6] =
    ["ready", "draining", "drained", "unreachable", "lost", "troubled"];
/// All of the protocol, as gRPC reflection serves it.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors"));
/// The largest request that a client may send, policies aside.
pub const MAX_REQUEST_BYTES: usize = 32 << 20;
/// The most messages that any request may have within it.
pub const MAX_REQUEST_PARTS: usize = 1_000_000;
/// The largest frame in a tunnel, and the most data that Heddle puts in one.
pub const MAX_FRAME_BYTES: usize = 2 << 20;
pub const FRAME_DATA_BYTES: usize = 64 << 10;
/// The largest message of any kind.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// The entries of a packed environment, as keys and values.
pub fn variables(environment: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    environment.split(|byte| *byte == 0).filter_map(|entry| {
        let equals = entry.iter().position(|byte| *byte == b'=')?;
        Some((&entry[..equals], &entry[equals + 1..]))
    })
}

/// Adds an entry to a packed environment.
pub fn push_variable(environment: &mut Vec<u8>, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
    for part in [key.as_ref(), b"=", value.as_ref(), b"\0"] {
        environment.extend_from_slice(part);
    }
}

impl From<policy_source::Policy> for SetPolicyRequest {
    fn from(policy: policy_source::Policy) -> Self {
        Self { main: Some(PolicySource { policy: Some(policy) }), ..Self::default() }
    }
}

impl From<frame::Content> for Frame {
    fn from(content: frame::Content) -> Self {
        Self { content: Some(content) }
    }
}

impl JobSpec {
    /// Whether it is one plain task that asks for no second attempt, as one with a console must be.
    pub fn runs_once(&self) -> bool {
        let [stage] = &self.stages[..] else { return false };
        stage.tasks.unwrap_or(1) == 1
            && stage.retries == 0
            && stage.requeue_on.unwrap_or_default() == RequeueOn::default()
            && !stage.speculative
            && stage.master.is_none()
    }
}

impl JobState {
    pub const ALL: [Self; 5] =
        [Self::Pending, Self::Running, Self::Succeeded, Self::Failed, Self::Cancelled];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }

    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

impl TaskCounts {
    pub fn ended(&self) -> u64 {
        self.succeeded + self.failed + self.cancelled
    }
}

/// Whether it can name a node or a relay, and so a folder.
pub fn is_plain_name(name: &str) -> bool {
    name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
        && name.len() <= 200
        && !name.trim_matches('.').is_empty()
}

/// Whether a master may ask for it: a node's name, or a slash and a rack's.
pub fn is_place(place: &str) -> bool {
    let is_rack = |rack: &str| (1..=1_024).contains(&rack.len()) && !rack.contains('|');
    place.strip_prefix('/').map_or_else(|| is_plain_name(place), is_rack)
}

/// Whether it names an entry of a folder, and nothing outside that.
pub fn is_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && name.len() <= 255 && !name.contains(['/', '\0'])
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
