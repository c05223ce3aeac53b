//! Browsers that have signed in, and the one-time codes that they do it with.
//!
//! A session stands for the proof that it was opened with, which is checked again at each call. It is
//! in memory only, so one that leaks to whatever takes the port of a stopped host is worth nothing.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use heddle_core::{
    Instant, Millis, Name,
    units::{DAY, MINUTE},
};
use heddle_proto::{
    Vouch,
    token::{Hash, Secret},
};

use crate::clock;

/// Past this, a user's oldest ends.
const PER_USER: usize = 64;

/// What a caller has shown.
#[derive(Clone)]
pub(crate) enum Proof {
    Local { uid: u32 },
    Token { sha256: Hash, vouch: Option<Vouch> },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pass {
    /// It is good for opening one session, and nothing else.
    Code,
    Session,
}

impl Pass {
    fn life(self) -> Millis {
        match self {
            Self::Code => 10 * MINUTE,
            Self::Session => 7 * DAY,
        }
    }
}

struct Entry {
    pass: Pass,
    proof: Proof,
    user: Name,
    expires: Instant,
}

#[derive(Clone, Default)]
pub(crate) struct Sessions(Arc<Mutex<HashMap<Hash, Entry>>>);

impl Sessions {
    fn entries(&self) -> MutexGuard<'_, HashMap<Hash, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives its secret, and when it expires.
    pub(crate) fn issue(&self, pass: Pass, proof: Proof, user: Name) -> (Secret, Instant) {
        let (mut entries, secret, now) = (self.entries(), Secret::random(), clock::wall());
        entries.retain(|_, entry| entry.expires > now);
        let own = Vec::from_iter(entries.iter().filter(|(_, e)| e.user == user && e.pass == pass));
        if own.len() >= PER_USER
            && let Some(&(&oldest, _)) = own.iter().min_by_key(|(_, entry)| entry.expires)
        {
            entries.remove(&oldest);
        }
        let expires = now + pass.life();
        entries.insert(secret.sha256(), Entry { pass, proof, user, expires });
        (secret, expires)
    }

    /// This uses a code up.
    pub(crate) fn redeem(&self, pass: Pass, sha256: &Hash) -> Option<Proof> {
        let mut entries = self.entries();
        let entry = entries.get(sha256).filter(|e| e.pass == pass && e.expires > clock::wall())?;
        let proof = entry.proof.clone();
        if pass == Pass::Code {
            entries.remove(sha256);
        }
        Some(proof)
    }

    pub(crate) fn close(&self, sha256: &Hash) {
        self.entries().remove(sha256);
    }
}
