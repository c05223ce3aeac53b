use heddle_core::{SpecError, units};
use heddle_proto::{
    AuditLog, AuditRequest, CreateTokenRequest, Empty, HostList, Identity, JoinRequest, NewToken,
    Session, SignInLink, TokenIds, TokenList, VERSION, Whereabouts,
    access_server::Access,
    is_plain_name,
    members_server::Members,
    token::{Secret, Ticket},
};
use tonic::{Request, Response, codegen::BoxStream};

use super::{Answer, Services, machine};
use crate::{
    Error,
    access::{Grant, Kind, NAME_BYTES, Pass, Proof},
    clock,
    net::InSession,
    store,
};

const MOST_ENTRIES: u32 = 100_000;
const LONGEST_LIFE: u64 = 3_650 * units::DAY;

fn new_grant(request: CreateTokenRequest, secret: &Secret) -> Result<Grant, Error> {
    let CreateTokenRequest { kind, name, lifetime_ms } = request;
    SpecError::range(
        "a token's life",
        lifetime_ms,
        (units::SECOND, LONGEST_LIFE),
        units::duration,
    )?;
    let is_user = (1..=NAME_BYTES).contains(&name.len())
        && !name.contains(|c: char| c.is_whitespace() || c.is_control());
    let kind = match kind.parse() {
        Ok(kind @ (Kind::User | Kind::Admin)) if is_user => kind,
        Ok(kind @ (Kind::Join | Kind::RelayJoin)) if name.is_empty() || is_plain_name(&name) => {
            kind
        }
        Ok(kind @ Kind::Metrics) if name.is_empty() => kind,
        Ok(Kind::User | Kind::Admin) => {
            return Err(Error::Invalid(format!("{name:?} cannot name a user")));
        }
        Ok(Kind::Join | Kind::RelayJoin) => {
            return Err(Error::Invalid(format!("{name:?} cannot name a node")));
        }
        _ => {
            return Err(Error::Invalid(
                "a token's kind is user, admin, join, relay-join or metrics".into(),
            ));
        }
    };
    let created = clock::wall();
    Ok(Grant { sha256: secret.sha256(), kind, name, created, expires: Some(created + lifetime_ms) })
}

impl Services {
    /// Gives the user, the secret, and when that expires.
    fn issue(&self, pass: Pass, request: Request<Empty>) -> Result<(String, Secret, u64), Error> {
        let proof = request.extensions().get::<Proof>().cloned();
        let proof = proof.ok_or_else(|| Error::Denied("one session cannot open another".into()))?;
        let user = self.open(request)?.0.by.owner.user.clone();
        let (secret, expires) = self.setup.sessions.issue(pass, proof, user.clone());
        Ok((user.to_string(), secret, expires))
    }
}

#[tonic::async_trait]
impl Access for Services {
    async fn who_am_i(&self, request: Request<Empty>) -> Answer<Identity> {
        let by = self.open(request)?.0.by;
        let groups = by.owner.groups.iter().map(ToString::to_string).collect();
        Ok(Identity { user: by.name().into(), groups, admin: by.is_admin, version: VERSION.into() }
            .into())
    }

    async fn create_token(&self, request: Request<CreateTokenRequest>) -> Answer<NewToken> {
        let ((call, request), secret) = (self.open(request)?, Secret::random());
        let hosts = self.setup.hosts.borrow().clone();
        let (grant, authority) = (new_grant(request, &secret)?, self.setup.authority.as_ref());
        let token = match authority.filter(|_| !hosts.is_empty()) {
            _ if grant.kind == Kind::Metrics => secret.to_string(),
            Some(authority) => {
                let cluster =
                    Whereabouts { hosts, authority: authority.certificate.clone().into() };
                Ticket { secret, cluster }.to_string()
            }
            None => {
                let cause = "tokens are for the network; start the host with --listen";
                return Err(Error::Invalid(cause.into()).into());
            }
        };
        let (about, action) = (Some((&grant).into()), format!("created {}", grant.title()));
        call.engine.call(move |engine| engine.grant(grant, call.by.name(), &action)).await?;
        Ok(NewToken { about, token }.into())
    }

    async fn create_link(&self, request: Request<Empty>) -> Answer<SignInLink> {
        let no_dashboard =
            || Error::Invalid("the host has no dashboard: it was started with --web off".into());
        let url = self.setup.dashboard.as_ref().ok_or_else(no_dashboard)?;
        let (_, code, expires) = self.issue(Pass::Code, request)?;
        Ok(SignInLink { url: format!("{url}#{code}"), expires }.into())
    }

    async fn open_session(&self, request: Request<Empty>) -> Answer<Session> {
        let (user, secret, _) = self.issue(Pass::Session, request)?;
        Ok(Session { secret: secret.to_string(), user }.into())
    }

    async fn close_session(&self, request: Request<Empty>) -> Answer<Empty> {
        request.extensions().get().inspect(|InSession(sha256)| self.setup.sessions.close(sha256));
        Ok(Empty {}.into())
    }

    async fn list_tokens(&self, request: Request<Empty>) -> Answer<TokenList> {
        Ok(TokenList {
            tokens: self.open(request)?.0.engine.read(|engine| Ok(engine.tokens())).await?,
        }
        .into())
    }

    async fn revoke_tokens(&self, request: Request<TokenIds>) -> Answer<Empty> {
        let (call, TokenIds { ids }) = self.open(request)?;
        call.engine.call(move |engine| engine.revoke(&ids, call.by.name())).await?;
        Ok(Empty {}.into())
    }

    async fn audit(&self, request: Request<AuditRequest>) -> Answer<AuditLog> {
        let (call, AuditRequest { limit }) = self.open(request)?;
        let entries =
            call.readers.read(move |db| Ok(store::access::audit(db, limit.min(MOST_ENTRIES))?));
        Ok(AuditLog { entries: entries.await? }.into())
    }
}

#[tonic::async_trait]
impl Members for Services {
    type WatchHostsStream = BoxStream<HostList>;

    async fn join(&self, request: Request<JoinRequest>) -> Answer<Empty> {
        let invitation = machine(&request).ok_or(Error::NoToken)?;
        self.engine.call(move |engine| engine.join(&invitation, request.into_inner())).await?;
        Ok(Empty {}.into())
    }

    async fn watch_hosts(&self, _: Request<Empty>) -> Answer<Self::WatchHostsStream> {
        let mut hosts = self.setup.hosts.subscribe();
        hosts.mark_changed();
        Ok(Response::new(Box::pin(futures_util::stream::unfold(hosts, |mut hosts| async {
            hosts.changed().await.ok()?;
            let list = HostList { hosts: hosts.borrow_and_update().clone() };
            Some((Ok(list), hosts))
        }))))
    }
}
