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
use tracing::{Instrument, field};

use super::{
    Request, Response,
    bodies::{Guarded, Metered},
    door::{Origin, Peer},
    relay,
};
use crate::{
    Error,
    access::{
        self, Caller, Keyring, Kind, NAME_BYTES, Pass, Person, Proof, Quotas, Right, Sessions,
    },
    clock,
    meters::Tally,
    term::Setup,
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
    sessions: Sessions,
    requests: Tally,
}

/// Marks a call that the dashboard makes for a browser.
#[derive(Clone)]
pub(super) struct FromBrowser;

#[derive(Clone)]
pub(crate) struct InSession(pub(crate) Hash);

fn bearer(headers: &MetadataMap) -> Result<Proof, Error> {
    let token =
        headers.get("authorization").and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let sha256 =
        token.ok_or(Error::NoToken)?.parse::<Secret>().map_err(|_| Error::UnknownToken)?.sha256();
    let vouch = headers.get_bin(VOUCH_HEADER).map(|value| {
        let vouch = value.to_bytes().ok().and_then(|bytes| Vouch::decode(bytes).ok());
        vouch.ok_or_else(|| Error::Invalid("the relay's word for its user is garbled".into()))
    });
    Ok(Proof::Token { sha256, vouch: vouch.transpose()? })
}

impl Gate {
    pub(crate) fn new(routes: Routes, keyring: Keyring, own_user: String, setup: &Setup) -> Self {
        let config = &setup.config;
        Self {
            routes: routes.prepare(),
            keyring,
            host_sha256: setup.authority.as_ref().map(|authority| authority.host_secret().sha256()),
            own_user,
            admins: config.admins.clone(),
            admin_groups: config.admin_groups.clone(),
            quotas: Quotas::new(config.requests),
            sessions: setup.sessions.clone(),
            requests: setup.meters.requests.clone(),
        }
    }

    pub(super) async fn admit(&self, peer: &Peer, request: Request) -> Result<Response, Error> {
        let span = tracing::debug_span!("call", method = request.uri().path(), user = field::Empty);
        let answer = self.check_and_serve(peer, request).instrument(span.clone()).await;
        let result = match &answer {
            Ok(_) => "admitted",
            Err(Error::OverLimit(_)) => "over-limit",
            Err(_) => "denied",
        };
        self.requests.count(result);
        tracing::debug!(parent: &span, cause = answer.as_ref().err().map(ToString::to_string), "{result}");
        answer
    }

    async fn check_and_serve(&self, peer: &Peer, mut request: Request) -> Result<Response, Error> {
        // A load balancer has no token, and learns only that this host leads.
        if request.uri().path() == "/grpc.health.v1.Health/Check" {
            let Ok(response) = self.routes.clone().oneshot(request).await;
            return Ok(response);
        }
        let right = Right::needed_for(request.uri().path());
        let (caller, revoked) = match right {
            Right::Master => self.master(peer, request.headers())?,
            _ => self.identify(peer, self.proof(peer, &mut request)?).await?,
        };
        if let Caller::Person(person) = &caller {
            tracing::Span::current().record("user", person.name());
        }
        access::check(&caller, right)?;
        // Flow control bounds what one of these holds, however much passes through it.
        let is_tunnel = request.uri().path() == "/heddle.v1.Tunnels/Open";
        let is_stream = is_tunnel
            || matches!(
                request.uri().path().strip_prefix("/heddle.v1."),
                Some("Jobs/Logs" | "Jobs/List" | "Jobs/History" | "Reports/Events")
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
            request.extensions_mut().insert(call.clone());
            if !is_tunnel {
                request = request.map(|body| Body::new(Metered { body, call }));
            }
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

    /// It also notes on the request what a session may be opened with, or which one it is in.
    fn proof(&self, peer: &Peer, request: &mut Request) -> Result<Proof, Error> {
        let mut proof = match peer.origin() {
            Origin::Local { uid } => Proof::Local { uid },
            _ => bearer(&MetadataMap::from_headers(std::mem::take(request.headers_mut())))?,
        };
        if let (Some(FromBrowser), &Proof::Token { sha256, .. }) =
            (request.extensions().get(), &proof)
        {
            if let Some(original) = self.sessions.redeem(Pass::Session, &sha256) {
                request.extensions_mut().insert(InSession(sha256));
                return Ok(original);
            }
            if request.uri().path() == "/heddle.v1.Access/OpenSession" {
                proof = self.sessions.redeem(Pass::Code, &sha256).unwrap_or(proof);
            }
        }
        request.extensions_mut().insert(proof.clone());
        Ok(proof)
    }

    async fn identify(
        &self,
        peer: &Peer,
        proof: Proof,
    ) -> Result<(Caller, Option<CancellationToken>), Error> {
        let (sha256, vouch) = match proof {
            Proof::Token { sha256, vouch } => (sha256, vouch),
            Proof::Local { uid } => {
                peer.recognise(|| uid.to_string().into());
                return Ok((self.person(relay::vouch_for(uid).await?, false)?, None));
            }
        };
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
