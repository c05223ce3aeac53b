//! Every call to a leading host passes here: it is given a caller, checked, and counted.

use std::sync::Arc;

use heddle_core::{Name, Owner, SpecError};
use heddle_proto::{
    MASTER_HEADER, Vouch, account,
    route::VOUCH_HEADER,
    token::{Hash, Secret},
};
use prost::Message;
use tokio_util::sync::CancellationToken;
use tonic::{body::Body, metadata::MetadataMap, service::Routes};
use tower::ServiceExt;

use super::{
    Request, Response,
    bodies::{Guarded, Metered},
    door::{Origin, Peer},
    relay,
};
use crate::{
    Config, Error,
    access::{self, Caller, Keyring, Kind, NAME_BYTES, Person, Quotas, Right},
    clock,
};

pub(crate) struct Gate {
    routes: Routes,
    keyring: Keyring,
    /// Of the secret that the other hosts show.
    host_sha256: Option<Hash>,
    own_user: String,
    admins: Vec<String>,
    admin_groups: Vec<String>,
    quotas: Quotas,
}

impl Gate {
    pub(crate) fn new(
        routes: Routes,
        keyring: Keyring,
        host_secret: Option<Secret>,
        own_user: String,
        config: &Config,
    ) -> Self {
        Self {
            routes: routes.prepare(),
            keyring,
            host_sha256: host_secret.as_ref().map(Secret::sha256),
            own_user,
            admins: config.admins.clone(),
            admin_groups: config.admin_groups.clone(),
            quotas: Quotas::new(config.requests),
        }
    }

    pub(super) async fn admit(&self, peer: &Peer, mut request: Request) -> Result<Response, Error> {
        // A load balancer has no token, and learns only that this host leads.
        if request.uri().path() == "/grpc.health.v1.Health/Check" {
            let Ok(response) = self.routes.clone().oneshot(request).await;
            return Ok(response);
        }
        let right = Right::needed_for(request.uri().path());
        let (caller, revoked) = match peer.origin() {
            _ if right == Right::Master => self.master(peer, request.headers())?,
            Origin::Local { uid } => (self.person(relay::vouch_for(uid).await?, false)?, None),
            _ => {
                self.bearer(peer, &MetadataMap::from_headers(std::mem::take(request.headers_mut())))
                    .await?
            }
        };
        access::check(&caller, right)?;
        let is_stream = matches!(
            request.uri().path().strip_prefix("/heddle.v1.Jobs/"),
            Some("Logs" | "List" | "History")
        );
        let call = match (&caller, right) {
            (_, Right::Agent | Right::Member) => None,
            (Caller::Person(person), _) => {
                Some(self.quotas.open(&person.owner.user, person.is_admin, is_stream)?)
            }
            (Caller::Machine(grant), Right::Master) => {
                Some(self.quotas.open(&grant.name.as_str().into(), false, false)?)
            }
            (Caller::Machine(grant), _) => {
                Some(self.quotas.open(&grant.title().into(), false, false)?)
            }
        };
        let call = call.map(Arc::new);
        request.extensions_mut().insert(caller);
        if let Some(call) = call.clone() {
            request.extensions_mut().insert(call.usage.clone());
            request = request.map(|body| Body::new(Metered { body, call }));
        }
        let Ok(response) = self.routes.clone().oneshot(request).await;
        // Joining can use up the token that it is done with.
        let revoked = revoked
            .filter(|_| right != Right::Joiner)
            .map(|token| Box::pin(token.cancelled_owned()));
        Ok(response.map(|body| Body::new(Guarded { body, revoked, _call: call })))
    }

    /// Its credential has a header of its own, since a relay's token may be in the usual one.
    fn master(
        &self,
        peer: &Peer,
        headers: &http::HeaderMap,
    ) -> Result<(Caller, Option<CancellationToken>), Error> {
        let secret =
            headers.get(MASTER_HEADER).and_then(|text| text.to_str().ok()?.parse::<Secret>().ok());
        let key = secret.and_then(|secret| self.keyring.get(&secret.sha256()));
        let (grant, revoked) =
            key.filter(|(grant, _)| grant.kind == Kind::Master).ok_or(Error::NotAMaster)?;
        peer.recognise(|| grant.title().into());
        Ok((Caller::Machine(grant), Some(revoked)))
    }

    fn person(
        &self,
        Vouch { user, groups, is_operator }: Vouch,
        has_admin_token: bool,
    ) -> Result<Caller, Error> {
        SpecError::count("length of the user's name", user.len(), 1, NAME_BYTES)?;
        let is_listed = self.admins.contains(&user)
            || groups.iter().any(|group| self.admin_groups.contains(group));
        let owner =
            Owner { user: user.into(), groups: groups.into_iter().map(Name::from).collect() }
                .into();
        Ok(Caller::Person(Person {
            owner,
            is_admin: is_operator || has_admin_token || is_listed,
            is_operator,
        }))
    }

    async fn bearer(
        &self,
        peer: &Peer,
        headers: &MetadataMap,
    ) -> Result<(Caller, Option<CancellationToken>), Error> {
        let token = headers
            .get("authorization")
            .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
        let sha256 = token
            .ok_or(Error::NoToken)?
            .parse::<Secret>()
            .map_err(|_| Error::UnknownToken)?
            .sha256();
        let vouch = headers.get_bin(VOUCH_HEADER).map(|value| {
            let vouch = value.to_bytes().ok().and_then(|bytes| Vouch::decode(bytes).ok());
            vouch.ok_or_else(|| Error::Invalid("the relay's word for its user is garbled".into()))
        });
        let vouch = vouch.transpose()?;
        if let Some(vouch) = vouch.clone().filter(|_| self.host_sha256 == Some(sha256)) {
            peer.recognise(Name::default);
            return Ok((self.person(vouch, false)?, None));
        }
        let (grant, revoked) = self.keyring.get(&sha256).ok_or(Error::UnknownToken)?;
        if grant.expires.is_some_and(|at| at <= clock::wall()) {
            return Err(Error::Expired);
        }
        peer.recognise(|| grant.title().into());
        let caller = match (grant.kind, vouch) {
            // Their tasks on the host's machine could read the store.
            (Kind::Relay, Some(Vouch { user, .. }))
                if !self.admins.contains(&user) && (user == "root" || user == self.own_user) =>
            {
                return Err(Error::Denied(format!(
                    "a relay cannot speak for {user}, unless the host's `admins` lists that name"
                )));
            }
            (Kind::Relay, Some(vouch)) => {
                self.person(Vouch { is_operator: false, ..vouch }, false)?
            }
            (_, Some(_)) => return Err(Error::Denied("only a relay may speak for a user".into())),
            (Kind::User | Kind::Admin, None) => {
                let account = account::named(&grant.name).await.map_err(Error::Accounts)?;
                let groups = account.map(|account| account.groups.clone()).unwrap_or_default();
                self.person(
                    Vouch { user: grant.name.clone(), groups, is_operator: false },
                    grant.kind == Kind::Admin,
                )?
            }
            (_, None) => Caller::Machine(grant),
        };
        Ok((caller, Some(revoked)))
    }
}
