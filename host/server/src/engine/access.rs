//! Changes to tokens, and the record of what administrators do.

use heddle_core::{Instant, Millis, units::DAY};
use heddle_proto::{JoinRequest, Token, is_plain_name, token::Hash};

use super::Engine;
use crate::{
    Error,
    access::{Grant, Kind},
    clock, store,
};

/// Until then, the bearer of an expired token is told that this is why it fails.
const EXPIRED_KEPT: Millis = 7 * DAY;
const ACTION_BYTES: usize = 2_000;

impl Engine {
    /// It is stored along with the change, or not at all.
    pub(crate) fn record(&self, user: &str, action: &str) -> store::Result<()> {
        let action = &action[..action.floor_char_boundary(ACTION_BYTES)];
        tracing::debug!(user, action, "audit");
        self.store.save_action(self.now(), user, action)
    }

    pub(crate) fn tokens(&self) -> Vec<Token> {
        let mut grants = self.keyring.select(Grant::is_listed);
        grants.sort_by_key(|grant| (grant.created, grant.sha256));
        grants.iter().map(|grant| Token::from(&**grant)).collect()
    }

    pub(crate) fn grant(&mut self, grant: Grant, user: &str, action: &str) -> Result<(), Error> {
        self.store.save_grant(&grant)?;
        self.record(user, action)?;
        self.keyring.add(grant);
        Ok(())
    }

    pub(super) fn withdraw(&mut self, sha256: Hash) -> store::Result<()> {
        let keyring = self.keyring.clone();
        self.replies.push(Box::new(move |failure| {
            if failure.is_none() {
                keyring.remove(&sha256);
            }
        }));
        self.store.delete_grant(&sha256)
    }

    pub(crate) fn revoke(&mut self, ids: &[String], user: &str) -> Result<(), Error> {
        let ids = std::collections::BTreeSet::from_iter(ids);
        let grants = self.keyring.select(|grant| grant.is_listed() && ids.contains(&grant.id()));
        if let Some(id) = ids.iter().find(|&&id| grants.iter().all(|grant| grant.id() != *id)) {
            return Err(Error::Invalid(format!(
                "there is no token {id:?}; `heddle token list` lists them"
            )));
        }
        for grant in grants {
            self.withdraw(grant.sha256)?;
            let action = format!("revoked {}", grant.title());
            match grant.kind {
                // A node's name stays taken anyway, by the node's own record.
                Kind::Relay => self.grant(
                    Grant { kind: Kind::Retired, sha256: rand::random(), ..(*grant).clone() },
                    user,
                    &action,
                )?,
                _ => self.record(user, &action)?,
            }
        }
        Ok(())
    }

    /// Gives a machine an identity of its own.
    pub(crate) fn join(&mut self, invitation: &Grant, request: JoinRequest) -> Result<(), Error> {
        let JoinRequest { name, secret_sha256, is_relay } = request;
        let (kind, flag) = if is_relay { (Kind::Relay, " --relay") } else { (Kind::Node, "") };
        let denied = |cause: String| Err(Error::Denied(cause));
        let sha256 = secret_sha256[..].try_into().ok().filter(|_| is_plain_name(&name));
        let sha256 = sha256.ok_or_else(|| {
            Error::Invalid(format!("{name:?} cannot name a node, or its secret is wrong"))
        })?;
        if is_relay != (invitation.kind == Kind::RelayJoin) {
            return denied(format!(
                "agents and relays join with different tokens; `heddle token create{flag}` makes this kind"
            ));
        }
        if !invitation.name.is_empty() && invitation.name != name {
            return denied(format!(
                "this token is for {} alone; give that as --name",
                invitation.name
            ));
        }
        if let Some((known, _)) = self.keyring.get(&sha256) {
            let is_repeat = known.kind == kind && known.name == name;
            return if is_repeat { Ok(()) } else { denied("that secret is in use".into()) };
        }
        // Whoever takes over a name is sent its tasks, with their owners' environments.
        let mut holders = self.keyring.named(&name);
        holders.retain(|grant| grant.kind == kind || (is_relay && grant.kind == Kind::Retired));
        let is_taken =
            !holders.is_empty() || (!is_relay && self.cluster.node_named(&name).is_some());
        if is_taken && invitation.name.is_empty() {
            return denied(format!(
                "the name {name} is taken; give another --name, or take it over with a token from `heddle token create{flag} --node {name}`"
            ));
        }
        holders.iter().try_for_each(|old| self.withdraw(old.sha256))?;
        if !invitation.name.is_empty() {
            // Used again, it would let another machine oust this one.
            self.withdraw(invitation.sha256)?;
        }
        let grant = Grant { sha256, kind, name, created: clock::wall(), expires: None };
        let action = format!("joined with {}, and has {}", invitation.title(), grant.title());
        self.grant(grant.clone(), &format!("{} {}", <&str>::from(kind), grant.name), &action)
    }

    pub(crate) fn delete_records(&mut self, before: Instant) -> Result<(), Error> {
        let stale = clock::wall().saturating_sub(EXPIRED_KEPT);
        for grant in self.keyring.select(|grant| grant.expires.is_some_and(|at| at < stale)) {
            self.withdraw(grant.sha256)?;
        }
        Ok(self.store.delete_records(before)?)
    }
}
