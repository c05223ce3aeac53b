//! Finding the leader among a cluster's hosts, over TLS.
//!
//! A host that is not leading says so in the handshake, by the protocol that it picks. A caller can
//! therefore try all hosts at once, and keep the one connection that speaks HTTP/2.

use std::{io, net::Ipv6Addr, sync::Arc, time::Duration};

use futures_util::future::select_ok;
use rustls::{ClientConfig, RootCertStore, crypto::CryptoProvider, pki_types::ServerName};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, timeout_at},
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::Whereabouts;

pub const DEFAULT_PORT: u16 = 7433;
/// The name that every host's certificate has, so that its address can change.
pub const HOST_NAME: &str = "heddle-host";
pub const LEADING: &[u8] = b"h2";
pub const STANDING_BY: &[u8] = b"heddle-standby";
pub const WITHOUT_STORE: &[u8] = b"heddle-no-store";

/// Longer than a fail-over.
const PATIENCE: Duration = Duration::from_secs(6);
const RETRY: Duration = Duration::from_millis(200);

/// `NAME:PORT`, from that or from a name alone.
pub fn address(text: &str) -> Result<String, String> {
    address_at(text, DEFAULT_PORT)
}

pub fn address_at(text: &str, usual_port: u16) -> Result<String, String> {
    let text = text.trim();
    let (name, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((name, port)) => (name, port.parse().ok()),
        None => (text, Some(usual_port)),
    };
    let is_sound = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(inside) => inside.parse::<Ipv6Addr>().is_ok(),
        None => !name.contains(':') && ServerName::try_from(name).is_ok(),
    };
    let advice = || {
        format!(
            "{text:?} is not an address such as head, 10.0.0.1:{usual_port} or [::1]:{usual_port}"
        )
    };
    port.filter(|_| is_sound).map(|port| format!("{name}:{port}")).ok_or_else(advice)
}

#[expect(deprecated, reason = "the other provider adds minutes to a build")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub fn client_config(roots: RootCertStore) -> Result<ClientConfig, rustls::Error> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

#[derive(Clone)]
pub(crate) struct Dialler {
    connector: TlsConnector,
    hosts: Arc<[String]>,
}

impl Dialler {
    pub(crate) fn new(cluster: &Whereabouts) -> Result<Self, rustls::Error> {
        let mut roots = RootCertStore::empty();
        roots.add(cluster.authority[..].into())?;
        let mut config = client_config(roots)?;
        config.alpn_protocols = [LEADING, STANDING_BY, WITHOUT_STORE].map(Vec::from).into();
        Ok(Self { connector: Arc::new(config).into(), hosts: cluster.hosts[..].into() })
    }

    pub(crate) async fn find_leader(self) -> io::Result<TlsStream<TcpStream>> {
        if self.hosts.is_empty() {
            return Err(io::Error::other("the token has no address; set HEDDLE_HOST"));
        }
        let mut causes =
            Vec::from_iter(self.hosts.iter().map(|_| io::Error::other("it does not answer")));
        let tries = self
            .hosts
            .iter()
            .zip(&mut causes)
            .map(|(host, cause)| Box::pin(self.court(host, cause)));
        if let Ok(Ok((stream, _))) = timeout_at(Instant::now() + PATIENCE, select_ok(tries)).await {
            return Ok(stream);
        }
        let causes = self.hosts.iter().zip(causes).map(|(host, cause)| format!("{host}: {cause}"));
        Err(io::Error::other(Vec::from_iter(causes).join("; ")))
    }

    /// Among several hosts, any may take the lead at any moment, so each is tried again and again.
    async fn court(&self, host: &str, cause: &mut io::Error) -> Result<TlsStream<TcpStream>, ()> {
        loop {
            match self.connect(host).await {
                Ok(stream) => return Ok(stream),
                Err(error) => *cause = error,
            }
            if self.hosts.len() == 1 {
                return Err(());
            }
            sleep(RETRY).await;
        }
    }

    async fn connect(&self, host: &str) -> io::Result<TlsStream<TcpStream>> {
        let stream = TcpStream::connect(host).await?;
        stream.set_nodelay(true)?;
        let name = ServerName::try_from(HOST_NAME).map_err(io::Error::other)?;
        let stream =
            self.connector.connect(name, stream).await.map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData => {
                    io::Error::other(format!("it is not a host of the token's cluster ({error})"))
                }
                _ => error,
            })?;
        match stream.get_ref().1.alpn_protocol() {
            Some(LEADING) => Ok(stream),
            Some(WITHOUT_STORE) => Err(io::Error::other("it cannot use its database")),
            _ => Err(io::Error::other(
                "it is a standby; if the leader is not listed here, name it in HEDDLE_HOST",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_get_the_default_port_or_are_refused() {
        for (text, full) in [
            ("head", "head:7433"),
            (" 10.0.0.1:80", "10.0.0.1:80"),
            ("[::1]", "[::1]:7433"),
            ("[::]:0", "[::]:0"),
        ] {
            assert_eq!(address(text).unwrap(), full);
        }
        for text in ["", "::1", "7433", "head:", "head:70000", "https://head:1", "a b", "[head]"] {
            assert!(address(text).is_err(), "{text}");
        }
    }
}
