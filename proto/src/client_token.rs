//! The token with which a client proves to an application's master who it is.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

fn seal(key: &[u8], user: &str) -> Option<Hmac<Sha256>> {
    Some(Hmac::new_from_slice(key).ok()?.chain_update(user))
}

pub fn make(key: &[u8], user: &str) -> Option<String> {
    Some(format!("{user}:{}", hex::encode(seal(key, user)?.finalize().into_bytes())))
}

/// The user that the host made the token for.
pub fn check<'t>(key: &[u8], token: &'t str) -> Option<&'t str> {
    let (user, proof) = token.rsplit_once(':')?;
    seal(key, user)?.verify_slice(&hex::decode(proof).ok()?).ok().map(|()| user)
}
