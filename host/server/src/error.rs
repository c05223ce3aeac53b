//! Why a request failed.

use heddle_core::{AdmissionError, JobError, JobId, QueueError, SpecError};
use heddle_sandbox::LoadError;
use tonic::{Code, Status};

use crate::store::SqlError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Spec(#[from] SpecError),
    #[error(transparent)]
    Admission(#[from] AdmissionError),
    #[error("the queues were refused, and nothing changed: {0}")]
    Queues(#[from] QueueError),
    #[error("{0}")]
    Invalid(String),
    #[error("there is no job {0}; `heddle jobs --all` lists them")]
    UnknownJob(JobId),
    #[error("there is no node {0:?}; `heddle nodes` lists them")]
    UnknownNode(String),
    #[error("job {0} has already ended")]
    Ended(JobId),
    #[error("that task of job {0} is not running; `heddle why {0}` says why")]
    NotRunning(JobId),
    #[error("the task's node, {0}, is unreachable")]
    NodeAway(String),
    #[error("{0}")]
    Conflict(String),
    #[error("the policy was refused, and nothing changed: {0}")]
    Policy(#[from] LoadError),
    #[error("the deadline cannot be promised, so the job was not submitted: {0}")]
    NoPromise(String),
    #[error(
        "no policy is running to promise the deadline, so the job was not submitted; try again"
    )]
    NoPolicy,
    #[error("there is no earlier policy to roll back to")]
    NoEarlierPolicy,
    #[error(
        "this is Heddle {1}, with protocol {0}, and the host or its relay is {version}, with protocol {protocol}; upgrade the older one",
        version = heddle_proto::VERSION,
        protocol = heddle_proto::PROTOCOL
    )]
    Protocol(u32, String),
    #[error("over the network, a call needs a token; set HEDDLE_TOKEN")]
    NoToken,
    #[error("the host does not know this token: it has been revoked, or has expired")]
    UnknownToken,
    #[error(
        "this call needs the credential of a running master, from its HEDDLE_MASTER, in the header heddle-master"
    )]
    NotAMaster,
    #[error(
        "the master of job {0} has not registered; `heddle why {0}` says whether it is running"
    )]
    Unregistered(JobId),
    #[error("the token has expired; an administrator makes another with `heddle token create`")]
    Expired,
    #[error("{0}")]
    Denied(String),
    #[error("{0}, which is the limit; try again in a moment")]
    OverLimit(String),
    #[error("cannot look the user up: {0}")]
    Accounts(std::io::Error),
    #[error("another machine is connected as {0:?}; give this agent another --name")]
    NameTaken(String),
    #[error("the host could not use its store, so nothing was acknowledged: {0}")]
    Store(#[from] SqlError),
    #[error("the host has stopped scheduling")]
    Stopped,
}

impl From<JobError> for Error {
    fn from(error: JobError) -> Self {
        match error {
            JobError::NotLive(job) => Self::Ended(job),
            JobError::Queue(cause) => cause.into(),
            JobError::Spec(cause) => cause.into(),
            other => Self::Conflict(other.to_string()),
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::NoToken | Error::UnknownToken | Error::Expired | Error::NotAMaster => {
                Code::Unauthenticated
            }
            Error::Spec(SpecError::QueueFull(_)) | Error::OverLimit(_) => Code::ResourceExhausted,
            Error::Denied(_)
            | Error::Admission(AdmissionError::Denied(..) | AdmissionError::Refused(..)) => {
                Code::PermissionDenied
            }
            Error::Spec(_)
            | Error::Admission(_)
            | Error::Queues(_)
            | Error::Invalid(_)
            | Error::Policy(_) => Code::InvalidArgument,
            Error::UnknownJob(_) | Error::UnknownNode(_) => Code::NotFound,
            Error::Ended(_)
            | Error::NotRunning(_)
            | Error::NodeAway(_)
            | Error::Conflict(_)
            | Error::Unregistered(_)
            | Error::NoPromise(_)
            | Error::NoPolicy
            | Error::NoEarlierPolicy
            | Error::Protocol(..)
            | Error::NameTaken(_) => Code::FailedPrecondition,
            // The change may have been stored, so the client must ask again to find out.
            Error::Store(SqlError::Postgres(_)) | Error::Stopped => Code::Unavailable,
            Error::Store(_) | Error::Accounts(_) => Code::Aborted,
        };
        // The message travels in a header, and a client's limit for those is 16 KiB.
        let mut message = error.to_string();
        message.truncate(message.floor_char_boundary(4_000));
        Self::new(code, message)
    }
}
