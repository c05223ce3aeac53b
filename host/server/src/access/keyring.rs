//! The tokens that are in force, by the hashes of their secrets.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use heddle_core::Instant;
use heddle_proto::token::{self, Hash};
use tokio_util::sync::CancellationToken;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Kind {
    User,
    Admin,
    /// It lets agents join, each as a [`Kind::Node`].
    Join,
    RelayJoin,
    /// For Prometheus.
    Metrics,
    Node,
    Relay,
    /// For one attempt of an application's master. It has the name of the job's owner.
    Master,
    /// It has no secret. It keeps the name of a relay that was revoked from being claimed again.
    Retired,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) sha256: Hash,
    pub(crate) kind: Kind,
    /// Empty on a token that lets any new name join.
    pub(crate) name: String,
    pub(crate) created: Instant,
    pub(crate) expires: Option<Instant>,
}

impl Grant {
    /// Whether administrators see it, and can revoke it.
    pub(crate) fn is_listed(&self) -> bool {
        !matches!(self.kind, Kind::Retired | Kind::Master)
    }

    pub(crate) fn id(&self) -> String {
        token::id(&self.sha256)
    }

    /// "user token 0123456789ab for ada".
    pub(crate) fn title(&self) -> String {
        let of = if self.name.is_empty() { "" } else { " for " };
        format!("{} token {}{of}{}", <&str>::from(self.kind), self.id(), self.name)
    }
}

impl From<&Grant> for heddle_proto::Token {
    fn from(grant: &Grant) -> Self {
        let Grant { kind, name, created, expires, .. } = grant.clone();
        Self { id: grant.id(), kind: <&str>::from(kind).into(), name, created, expires }
    }
}

/// A grant, and the signal that ends the calls made with it.
pub(crate) type Key = (Arc<Grant>, CancellationToken);

#[derive(Default)]
struct Keys {
    all: HashMap<Hash, Key>,
    by_name: BTreeSet<(String, Hash)>,
}

/// Only the engine changes it, along with the store.
#[derive(Clone, Default)]
pub(crate) struct Keyring(Arc<RwLock<Keys>>);

impl Keyring {
    fn keys(&self) -> RwLockReadGuard<'_, Keys> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn keys_mut(&self) -> RwLockWriteGuard<'_, Keys> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn get(&self, sha256: &Hash) -> Option<Key> {
        self.keys().all.get(sha256).cloned()
    }

    pub(crate) fn select(&self, is_wanted: impl Fn(&Grant) -> bool) -> Vec<Arc<Grant>> {
        let keys = self.keys();
        let all = keys.all.values().map(|(grant, _)| grant);
        all.filter(|grant| is_wanted(grant)).cloned().collect()
    }

    pub(crate) fn named(&self, name: &str) -> Vec<Arc<Grant>> {
        let keys = self.keys();
        let found = keys.by_name.range((name.into(), [0; 32])..=(name.into(), [u8::MAX; 32]));
        found.filter_map(|(_, sha256)| Some(keys.all.get(sha256)?.0.clone())).collect()
    }

    pub(crate) fn add(&self, grant: Grant) {
        let Keys { all, by_name } = &mut *self.keys_mut();
        all.entry(grant.sha256).or_insert_with(|| {
            by_name.insert((grant.name.clone(), grant.sha256));
            (grant.into(), CancellationToken::new())
        });
    }

    /// Call once its deletion is stored, since a refusal stops an agent for good.
    pub(crate) fn remove(&self, sha256: &Hash) {
        let mut keys = self.keys_mut();
        if let Some((grant, calls)) = keys.all.remove(sha256) {
            keys.by_name.remove(&(grant.name.clone(), *sha256));
            calls.cancel();
        }
    }

    /// Makes it match the store.
    pub(crate) fn reset(&self, grants: Vec<Grant>) {
        let stored: HashMap<_, _> = grants.into_iter().map(|grant| (grant.sha256, grant)).collect();
        self.select(|grant| !stored.contains_key(&grant.sha256))
            .iter()
            .for_each(|grant| self.remove(&grant.sha256));
        stored.into_values().for_each(|grant| self.add(grant));
    }
}
