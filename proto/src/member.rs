//! The identity of an agent or a relay that has joined a cluster over the network.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use tonic::{Code, Status};

use crate::{
    Empty, JoinRequest,
    folder::private_file,
    members_client::MembersClient,
    route::{Link, Route},
    token::{Secret, Ticket},
};

const FILE_NAME: &str = "identity";

pub struct Member {
    path: PathBuf,
    request: JoinRequest,
    identity: Ticket,
    /// For use if the host does not know the identity.
    invitation: Option<Ticket>,
}

impl Member {
    /// `None` if the folder has no identity, and there is no invitation to get one with.
    pub fn open(
        folder: &Path,
        name: &str,
        is_relay: bool,
        invitation: Option<Ticket>,
    ) -> io::Result<Option<Self>> {
        let path = folder.join(FILE_NAME);
        let stored = match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            text => Some(text?.parse::<Ticket>()),
        };
        let identity = match (stored, &invitation) {
            (None, None) => return Ok(None),
            (Some(stored), None) => {
                stored.map_err(|_| io::Error::other("its identity is damaged; give --join"))?
            }
            (Some(Ok(mut stored)), Some(new))
                if stored.cluster.authority == new.cluster.authority =>
            {
                // The hosts may have moved since either was written.
                stored.cluster.hosts.extend_from_slice(&new.cluster.hosts);
                stored.cluster.hosts.sort();
                stored.cluster.hosts.dedup();
                stored
            }
            (Some(Ok(_)), Some(_)) => {
                let cause = format!(
                    "it has joined another cluster; to leave that, delete {}",
                    path.display()
                );
                return Err(io::Error::other(cause));
            }
            (_, Some(new)) => Ticket { secret: Secret::random(), cluster: new.cluster.clone() },
        };
        let request = JoinRequest { name: name.into(), is_relay, ..JoinRequest::default() };
        Ok(Some(Self { path, request, identity, invitation }))
    }

    pub fn route(&self) -> Route {
        Route::Remote(self.identity.clone())
    }

    fn save(&self) -> Result<(), Status> {
        let write = || {
            let draft = self.path.with_extension("new");
            let mut file = private_file().truncate(true).open(&draft)?;
            writeln!(file, "{}", self.identity)?;
            file.sync_all()?;
            fs::rename(draft, &self.path)?;
            fs::File::open(self.path.parent().unwrap_or(&self.path))?.sync_all()
        };
        write().map_err(|cause| {
            Status::resource_exhausted(format!("cannot write {}: {cause}", self.path.display()))
        })
    }

    /// Connects to the leader, and joins first if need be.
    pub async fn connect(&mut self) -> Result<(Link, HostWatch), Status> {
        loop {
            let link = self.route().dial().await?;
            let mut lists = match (
                MembersClient::new(link.clone()).watch_hosts(Empty {}).await,
                &self.invitation,
            ) {
                (Err(refusal), Some(invitation)) if refusal.code() == Code::Unauthenticated => {
                    self.join(invitation.secret.clone()).await?;
                    continue;
                }
                (answer, _) => answer?.into_inner(),
            };
            let hosts = lists
                .message()
                .await?
                .ok_or_else(|| Status::unavailable("the host hung up"))?
                .hosts;
            // A revoked identity must not come back by itself.
            self.invitation = None;
            // The address that worked may not be one that the hosts know themselves by.
            let known = &mut self.identity.cluster.hosts;
            let new = Vec::from_iter(hosts.into_iter().filter(|host| !known.contains(host)));
            if new.is_empty() {
                return Ok((link, HostWatch(lists)));
            }
            known.extend(new);
            self.save()?;
        }
    }

    async fn join(&mut self, invitation: Secret) -> Result<(), Status> {
        self.identity.secret = Secret::random();
        let is_first = !self.path.exists();
        // Saved first, so that a crash cannot leave the name with a secret that nobody has.
        self.save()?;
        let link =
            Route::Remote(Ticket { secret: invitation, ..self.identity.clone() }).dial().await?;
        let request = JoinRequest {
            secret_sha256: self.identity.secret.sha256().to_vec().into(),
            ..self.request.clone()
        };
        let joined = MembersClient::new(link).join(request).await;
        if is_first && joined.as_ref().is_err_and(is_final) {
            let _ = fs::remove_file(&self.path);
        }
        joined?;
        self.invitation = None;
        Ok(())
    }
}

pub struct HostWatch(tonic::Streaming<crate::HostList>);

impl HostWatch {
    /// Waits until there is cause to connect again. Safe to cancel.
    pub async fn ended(&mut self) -> Status {
        self.0
            .message()
            .await
            .err()
            .unwrap_or_else(|| Status::unavailable("the hosts have changed"))
    }
}

/// Whether trying again cannot help.
pub fn is_final(status: &Status) -> bool {
    use Code::{
        FailedPrecondition, InvalidArgument, PermissionDenied, Unauthenticated, Unimplemented,
    };
    !crate::route::is_disconnection(status)
        && matches!(
            status.code(),
            InvalidArgument
                | FailedPrecondition
                | PermissionDenied
                | Unauthenticated
                | Unimplemented
        )
}
