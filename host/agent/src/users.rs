//! Whose jobs this agent runs, and as whom. A user other than the agent's own is a **guest**.

use std::io;

use heddle_proto::{Guest, account, node_spec};
use rustix::{
    process::{Gid, Uid, getegid, geteuid, getgroups},
    thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid},
};

use crate::Options;

#[derive(Clone)]
pub(crate) enum Users {
    /// The agent is root, and runs each job as its submitter.
    Each {
        allows_root: bool,
    },
    Own(String),
    /// Everybody's jobs run as the agent's user.
    AllAsOwn,
}

impl Users {
    pub(crate) async fn new(options: &Options, has_joined: bool) -> io::Result<Self> {
        Ok(match account::own_uid() {
            0 if options.any_user => {
                return Err(io::Error::other(
                    "--any-user would run every job as root; leave it out",
                ));
            }
            0 => Self::Each { allows_root: options.allow_root || !has_joined },
            _ if options.any_user && !has_joined => {
                let cause = "--any-user would let every user act as the host's own; run the agent as another user, with --join";
                return Err(io::Error::other(cause));
            }
            _ if options.any_user => Self::AllAsOwn,
            uid => Self::Own(account::of(uid).await?.name.clone()),
        })
    }

    pub(crate) fn offer(&self) -> Option<node_spec::Users> {
        match self {
            Self::Each { allows_root: false } => Some(node_spec::Users::AllButUser("root".into())),
            Self::Own(user) => Some(node_spec::Users::OnlyUser(user.clone())),
            Self::Each { .. } | Self::AllAsOwn => None,
        }
    }

    /// `None` to act as the agent's own user. The host should know better than to ask for what is
    /// refused here, but it is not trusted with that.
    pub(crate) async fn admit(&self, user: &str) -> Result<Option<Guest>, String> {
        match self {
            Self::AllAsOwn => Ok(None),
            Self::Own(own) if own == user => Ok(None),
            Self::Own(own) => Err(format!("its node runs only the jobs of {own}")),
            Self::Each { allows_root } => {
                let found = account::named(user)
                    .await
                    .map_err(|cause| format!("its node cannot look up user {user}: {cause}"))?;
                match found
                    .ok_or_else(|| format!("there is no user {user} on its node"))?
                    .ids
                    .clone()
                {
                    Guest { uid: 0, .. } if *allows_root => Ok(None),
                    Guest { uid: 0, .. } => {
                        Err("its node runs nothing as root; see --allow-root".into())
                    }
                    guest => Ok(Some(guest)),
                }
            }
        }
    }
}

/// What the thread was before.
struct Own(Uid, Gid, Vec<Gid>);

impl Drop for Own {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, self.0, None)
            .and_then(|()| set_thread_res_gid(None, self.1, None))
            .and_then(|()| set_thread_groups(&self.2));
        if restored.is_err() {
            // It would do the next user's work with this one's rights.
            std::process::abort();
        }
    }
}

/// Does `work` with the guest's rights alone, on this thread. The real user stays root, so the guest
/// can neither signal nor trace this process meanwhile.
pub(crate) fn as_guest<T>(guest: Option<&Guest>, work: impl FnOnce() -> T) -> io::Result<T> {
    let Some(Guest { uid, gid, groups }) = guest else { return Ok(work()) };
    let own_groups = getgroups()?;
    set_thread_groups(&Vec::from_iter(groups.iter().copied().map(Gid::from_raw)))?;
    let _own = Own(geteuid(), getegid(), own_groups);
    set_thread_res_gid(None, Gid::from_raw(*gid), None)?;
    set_thread_res_uid(None, Uid::from_raw(*uid), None)?;
    Ok(work())
}

/// For a child that was made within [`as_guest`]: gives up root for good.
pub(crate) fn stay_guest() -> io::Result<()> {
    let (uid, gid) = (geteuid(), getegid());
    set_thread_res_gid(gid, gid, gid)?;
    Ok(set_thread_res_uid(uid, uid, uid)?)
}
