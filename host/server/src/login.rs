//! The relay of a login node. It stands where a host's socket would, so users there need no token.

use std::{path::Path, sync::Arc, time::Duration};

use heddle_proto::{
    folder,
    member::{self, Member},
    route,
    token::Ticket,
};
use tokio::sync::watch;

use crate::{
    Config, HostError,
    net::{Door, Relay, Role, Upstream, listen_locally},
};

const RETRY: Duration = Duration::from_millis(200);

/// Serves every user of this machine for good, through the hosts' restarts.
pub async fn relay(home: &Path, name: &str, invitation: Option<Ticket>) -> Result<!, HostError> {
    let _lock = crate::lock(home)?;
    let io_error = |cause| HostError::folder(home, cause);
    let own = home.join("relay");
    let member =
        folder::create_private(&own).and_then(|()| Member::open(&own, name, true, invitation));
    let member = member.map_err(io_error)?.ok_or(HostError::NotJoined)?;
    let listener = listen_locally(home, true).map_err(io_error)?;
    let (upstream, link) = watch::channel(Err("the relay has not reached a host yet".into()));
    let (_role, role) = watch::channel(Role::Relaying(Relay(link)));
    let door = Door::new(role, Duration::from_millis(Config::default().node_silent_after));
    tokio::select! {
        never = door.serve_local(listener) => Ok(never),
        refusal = stay_connected(member, upstream) => Err(refusal),
    }
}

async fn stay_connected(
    mut member: Member,
    upstream: watch::Sender<Result<Arc<Upstream>, String>>,
) -> HostError {
    loop {
        let status = match member.connect().await {
            Ok((_, mut hosts)) => {
                tracing::info!("the relay has joined the host");
                upstream.send_modify(|old| *old = Ok(Upstream::new(member.route())));
                hosts.ended().await
            }
            Err(status) => status,
        };
        let cause = route::explain(&status);
        if member::is_final(&status) {
            return HostError::Refused(cause);
        }
        if upstream.send_replace(Err(cause.clone())).err().as_ref() != Some(&cause) {
            tracing::warn!("the relay has no host for now: {cause}");
        }
        tokio::time::sleep(RETRY).await;
    }
}
