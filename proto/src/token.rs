//! Tokens as people pass them around: `heddle1.SECRET.WHEREABOUTS`, both parts in base64url.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use prost::Message;
use sha2::{Digest, Sha256};

use crate::Whereabouts;

const PREFIX: &str = "heddle1";

pub type Hash = [u8; 32];

#[derive(Debug, thiserror::Error)]
#[error(
    "that is not a whole token; one is a single word of some 600 letters that begins \"{PREFIX}.\""
)]
pub struct NotAToken;

#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub [u8; 32]);

impl Secret {
    pub fn random() -> Self {
        Self(rand::random())
    }

    pub fn sha256(&self) -> Hash {
        Sha256::digest(self.0).into()
    }
}

/// What a token is listed and revoked by.
pub fn id(sha256: &Hash) -> String {
    hex::encode(&sha256[..6])
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}.{}", BASE64.encode(self.0))
    }
}

/// Takes a token with or without its last part.
impl FromStr for Secret {
    type Err = NotAToken;

    fn from_str(text: &str) -> Result<Self, NotAToken> {
        let mut parts = text.split('.');
        let secret = parts.next().filter(|&first| first == PREFIX).and(parts.next());
        secret.and_then(|part| BASE64.decode(part).ok()?.try_into().ok()).map(Self).ok_or(NotAToken)
    }
}

/// A secret, with where to present it.
#[derive(Clone)]
pub struct Ticket {
    pub secret: Secret,
    pub cluster: Whereabouts,
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.secret, BASE64.encode(self.cluster.encode_to_vec()))
    }
}

impl FromStr for Ticket {
    type Err = NotAToken;

    fn from_str(text: &str) -> Result<Self, NotAToken> {
        // Mail and terminals break long words, and quote them.
        let text: String = text.split(|c: char| c.is_whitespace() || c == '>').collect();
        let text =
            text[text.find(PREFIX).ok_or(NotAToken)?..].trim_end_matches(['"', '\'', '`', '.']);
        let bytes = text.splitn(3, '.').nth(2).and_then(|part| BASE64.decode(part).ok());
        let cluster = bytes.and_then(|bytes| Whereabouts::decode(&bytes[..]).ok());
        let cluster = cluster.filter(|cluster| !cluster.authority.is_empty()).ok_or(NotAToken)?;
        Ok(Self { secret: text.parse()?, cluster })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_being_wrapped_but_not_being_cut() {
        let cluster = Whereabouts { hosts: vec!["a:1".into()], authority: vec![7; 300].into() };
        let text = Ticket { secret: Secret([1; 32]), cluster }.to_string();
        let wrapped = format!("\u{feff} \"{}\r\n>  {}\".\n", &text[..80], &text[80..]);
        assert_eq!(wrapped.parse::<Ticket>().unwrap().to_string(), text);
        assert!((0..text.len()).all(|end| text[..end].parse::<Ticket>().is_err()));
    }
}
