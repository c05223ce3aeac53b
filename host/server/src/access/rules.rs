//! Who may make each call. Whether a job is the caller's own is checked where the job is found.

use super::{Caller, Kind};
use crate::Error;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Right {
    AnyUser,
    /// Any user, or a token for metrics.
    Metrics,
    Admin,
    Agent,
    Member,
    Joiner,
    Master,
}

impl Right {
    /// A call that is not listed is for administrators.
    pub(crate) fn needed_for(path: &str) -> Self {
        match path.strip_prefix("/heddle.v1.").and_then(|rest| rest.split_once('/')) {
            Some(
                (
                    "Jobs",
                    "Submit" | "Wait" | "Cancel" | "Update" | "List" | "Show" | "Why" | "Logs",
                )
                | ("Jobs", "ListNodes" | "History" | "PutFile" | "Contact")
                | ("Jobs", "SubmitAll" | "Hold" | "Requeue" | "Retry")
                | ("Tunnels", "Open")
                | ("Policies", "List" | "Show")
                | ("Queues", "List" | "Export")
                | ("Reports", "Overview" | "Events" | "Usage")
                | ("Access", "WhoAmI" | "CreateLink" | "OpenSession" | "CloseSession"),
            ) => Self::AnyUser,
            Some(("Reports", "Metrics")) => Self::Metrics,
            None if path.starts_with("/grpc.reflection.") || path.starts_with("/grpc.health.") => {
                Self::AnyUser
            }
            Some(("Masters", _)) => Self::Master,
            Some(("Agents", _)) => Self::Agent,
            Some(("Members", "WatchHosts")) => Self::Member,
            Some(("Members", "Join")) => Self::Joiner,
            _ => Self::Admin,
        }
    }
}

pub(crate) fn check(caller: &Caller, right: Right) -> Result<(), Error> {
    let cause = match (caller, right) {
        (Caller::Person(_), Right::AnyUser | Right::Metrics) => return Ok(()),
        (Caller::Person(person), Right::Admin) if person.is_admin => return Ok(()),
        (Caller::Person(person), Right::Agent) if person.is_operator => return Ok(()),
        (Caller::Person(person), Right::Admin) => {
            format!("only an administrator may do that, and {} is not one", person.name())
        }
        (Caller::Person(_), Right::Agent) => {
            "only root and the host's own user may run an agent without a token; give --join".into()
        }
        (Caller::Person(_), Right::Member | Right::Joiner) => {
            "that is a user's token; `heddle token create` makes one for joining".into()
        }
        (Caller::Person(_), Right::Master) => return Err(Error::NotAMaster),
        (Caller::Machine(grant), _) => match (grant.kind, right) {
            (Kind::Node, Right::Agent)
            | (Kind::Master, Right::Master)
            | (Kind::Metrics, Right::Metrics)
            | (Kind::Node | Kind::Relay, Right::Member)
            | (Kind::Join | Kind::RelayJoin, Right::Joiner) => return Ok(()),
            (kind, _) => format!(
                "a {} token does not allow that; `heddle token create --user NAME` makes one for a user",
                <&str>::from(kind)
            ),
        },
    };
    Err(Error::Denied(cause))
}
