//! `heddle token`, `heddle web`, `heddle audit` and `heddle whoami`.

use anyhow::Result;
use clap::{Args, Subcommand};
use heddle_client::{Client, Error, patiently};
use heddle_core::units::{self, DAY};
use heddle_proto::{
    AuditEntry, AuditRequest, CreateTokenRequest, Empty, NewToken, SignInLink, Token, TokenIds,
    token::{self, Secret},
};

use crate::{
    connect,
    terminal::{self, joined, plain, print, tell, time},
};

#[derive(Subcommand)]
pub(crate) enum TokenCommand {
    /// Print a new token: for agents to join with, unless --user, --relay or --metrics is given
    Create(NewTokenOptions),
    /// List the tokens in force, and the identities of nodes and relays
    List,
    /// Revoke tokens or identities, and end the calls that use them
    Revoke {
        /// An id from the list, or the token itself
        #[arg(value_name = "ID", required = true)]
        ids: Vec<String>,
    },
}

#[derive(Args, Default)]
pub(crate) struct NewTokenOptions {
    /// For this user to set as HEDDLE_TOKEN
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Its bearer is an administrator
    #[arg(long, requires = "user")]
    admin: bool,
    /// For the relays of login nodes, which may speak for any user
    #[arg(long, conflicts_with = "user")]
    relay: bool,
    /// For Prometheus; it reads /metrics and nothing else
    #[arg(long, conflicts_with_all = ["user", "relay", "node"])]
    metrics: bool,
    /// For one use, by this name alone, in place of any machine that has it
    #[arg(long, value_name = "NAME", conflicts_with = "user", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    node: Option<String>,
    /// How long it is good for [default: 1d for joining, 90d for a user, 365d for metrics]
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    expires: Option<u64>,
}

impl NewTokenOptions {
    pub(crate) async fn create(self, client: &Client) -> Result<NewToken> {
        let (kind, life) = match (&self.user, self.admin, self.relay) {
            _ if self.metrics => ("metrics", 365 * DAY),
            (Some(_), true, _) => ("admin", 90 * DAY),
            (Some(_), false, _) => ("user", 90 * DAY),
            (None, _, true) => ("relay-join", DAY),
            (None, _, false) => ("join", DAY),
        };
        let name = self.user.or(self.node).unwrap_or_default();
        let request = CreateTokenRequest {
            kind: kind.into(),
            name,
            lifetime_ms: self.expires.unwrap_or(life),
        };
        // A repeat leaves a token that nobody has seen, which does no harm.
        Ok(patiently(|| async { client.access().create_token(request.clone()).await }).await?)
    }
}

fn print_new(new: &NewToken) -> Result<()> {
    let Token { id, kind, expires, .. } = new.about.clone().unwrap_or_default();
    let usage = match &*kind {
        "join" => "heddle agent --join TOKEN",
        "relay-join" => "heddle relay --join TOKEN",
        "metrics" => "Authorization: Bearer TOKEN",
        _ => "export HEDDLE_TOKEN=TOKEN",
    };
    tell(format_args!(
        "token {id} is good until {}, and cannot be shown again; use it as in `{usage}`",
        time(expires)
    ));
    print(&new.token)
}

impl TokenCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let client = connect().await?;
        match self {
            Self::Create(options) => {
                terminal::report(json, &options.create(&client).await?, print_new)
            }
            Self::List => {
                let tokens = patiently(|| async { client.access().list_tokens(Empty {}).await })
                    .await?
                    .tokens;
                let row = |t: &Token| {
                    [t.id.clone(), t.kind.clone(), t.name.clone(), time(t.created), time(t.expires)]
                };
                terminal::report(json, &tokens, |tokens| {
                    terminal::headed(
                        ["id", "kind", "name", "created", "expires"],
                        tokens.iter().map(row),
                    )
                })
            }
            Self::Revoke { ids } => {
                let id = |text: String| {
                    text.trim().parse().map_or(text, |secret: Secret| token::id(&secret.sha256()))
                };
                let ids = Vec::from_iter(ids.into_iter().map(id));
                client
                    .access()
                    .revoke_tokens(TokenIds { ids: ids.clone() })
                    .await
                    .map_err(Error::from)?;
                terminal::report(json, &ids, |ids| print(format_args!("revoked {}", joined(ids))))
            }
        }
    }
}

pub(crate) async fn audit(limit: u32, json: bool) -> Result<()> {
    let client = connect().await?;
    let mut entries =
        patiently(|| async { client.access().audit(AuditRequest { limit }).await }).await?.entries;
    entries.reverse();
    let row = |entry: &AuditEntry| [time(entry.at), entry.user.clone(), entry.action.clone()];
    terminal::report(json, &entries, |entries| {
        terminal::headed(["time", "who", "action"], entries.iter().map(row))
    })
}

pub(crate) async fn who_am_i(json: bool) -> Result<()> {
    let route = heddle_client::route()?;
    let client = Client::connect(route.clone()).await?;
    let identity = patiently(|| async { client.access().who_am_i(Empty {}).await }).await?;
    terminal::report(json, &identity, |identity| {
        terminal::fields([
            ("user", identity.user.clone()),
            ("groups", joined(&identity.groups)),
            ("administrator", if identity.admin { "yes" } else { "no" }.into()),
            ("host", plain(&format!("Heddle {}, {route}", identity.version))),
        ])
    })
}

pub(crate) async fn sign_in_link(client: &Client) -> Result<SignInLink> {
    Ok(patiently(|| async { client.access().create_link(Empty {}).await }).await?)
}

pub(crate) async fn web(json: bool) -> Result<()> {
    terminal::report(json, &sign_in_link(&connect().await?).await?, |link| {
        tell(format_args!(
            "this link signs one browser in as you, if it is opened by {}",
            time(link.expires)
        ));
        print(plain(&link.url))
    })
}
