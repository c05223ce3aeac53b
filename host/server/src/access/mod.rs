//! Who is calling, and what they may do.

mod authority;
mod keyring;
mod quota;
mod rules;
mod sessions;

use std::sync::Arc;

pub(crate) use authority::{Authority, Tls, server_config};
use heddle_core::Owner;
pub(crate) use keyring::{Grant, Keyring, Kind};
pub use quota::RequestLimits;
pub(crate) use quota::{OpenCall, Quotas};
pub(crate) use rules::{Right, check};
pub(crate) use sessions::{Pass, Proof, Sessions};

use crate::Error;

/// Who is on record for what a host does because of its own settings.
pub(crate) const CONFIGURATION: &str = "(configuration)";
/// The longest name of a user.
pub(crate) const NAME_BYTES: usize = 256;

#[derive(Clone)]
pub(crate) struct Person {
    pub(crate) owner: Arc<Owner>,
    pub(crate) is_admin: bool,
    /// Root or a host's own user, on that host's machine.
    pub(crate) is_operator: bool,
}

impl Person {
    pub(crate) fn name(&self) -> &str {
        &self.owner.user
    }

    pub(crate) fn may_manage(&self, owner: &str) -> bool {
        self.is_admin || self.name() == owner
    }

    /// `what` completes "may not", as in "cancel".
    pub(crate) fn check_owns(
        &self,
        owner: &str,
        what: &str,
        job: heddle_core::JobId,
    ) -> Result<(), Error> {
        let denied = || {
            Error::Denied(format!(
                "only its owner, {owner}, or an administrator may {what} job {job}"
            ))
        };
        self.may_manage(owner).then_some(()).ok_or_else(denied)
    }
}

#[derive(Clone)]
pub(crate) enum Caller {
    Person(Person),
    /// The bearer of a token that is not a user's.
    Machine(Arc<Grant>),
}
