//! The cluster's own certificate authority, which vouches for its hosts.
//!
//! Its certificates are valid for all time, so no wrong clock can cut a node off.

use std::sync::Arc;

use heddle_proto::{
    tls::{HOST_NAME, LEADING, STANDING_BY, WITHOUT_STORE, provider},
    token::Secret,
};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer},
};
use sha2::{Digest, Sha256};
use tokio_rustls::TlsAcceptor;

use crate::store::{self, Db, SqlError};

pub(crate) struct Authority {
    pub(crate) certificate: Vec<u8>,
    key: Vec<u8>,
}

/// One acceptor for each thing that a host can say of itself in the handshake.
pub(crate) struct Tls {
    pub(crate) leading: TlsAcceptor,
    pub(crate) standing_by: TlsAcceptor,
    pub(crate) without_store: TlsAcceptor,
}

/// Hosts' certificates name their issuer by these, so they must never change.
fn params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "Heddle");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

/// The library's default is P-384, with which a handshake takes many times as long.
fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}

pub(crate) fn server_config(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<ServerConfig, rustls::Error> {
    let builder = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?;
    builder.with_no_client_auth().with_single_cert(chain, key)
}

impl Authority {
    /// Makes one if the store has none.
    pub(crate) fn of(db: &Db) -> Result<Self, SqlError> {
        let key = new_key().map_err(SqlError::content)?;
        let certificate = params().self_signed(&key).map_err(SqlError::content)?;
        let [certificate, key] =
            store::access::authority(db, [certificate.der().to_vec(), key.serialize_der()])?;
        Ok(Self { certificate, key })
    }

    /// What a standby shows to the leader. Only those who can read the store know it.
    pub(crate) fn host_secret(&self) -> Secret {
        Secret(Sha256::new_with_prefix("heddle host").chain_update(&self.key).finalize().into())
    }

    /// Issues this host a certificate, whose key never leaves memory.
    pub(crate) fn issue(&self, address: &str) -> Result<ServerConfig, SqlError> {
        let issue = || -> Result<_, Box<dyn std::error::Error>> {
            let name =
                address.rsplit_once(':').map_or(address, |(name, _)| name.trim_matches(['[', ']']));
            let mut own = CertificateParams::new([HOST_NAME.into(), name.into()])?;
            own.distinguished_name.push(DnType::CommonName, HOST_NAME);
            own.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            own.use_authority_key_identifier_extension = true;
            let (key, issuer) =
                (new_key()?, Issuer::new(params(), KeyPair::try_from(&self.key[..])?));
            let chain = vec![own.signed_by(&key, &issuer)?.into()];
            let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
            Ok(server_config(chain, key)?)
        };
        issue().map_err(SqlError::content)
    }

    pub(crate) fn tls(&self, address: &str) -> Result<Tls, SqlError> {
        let config = self.issue(address)?;
        let [leading, standing_by, without_store] =
            [LEADING, STANDING_BY, WITHOUT_STORE].map(|protocol| {
                let mut config = config.clone();
                config.alpn_protocols = vec![protocol.into()];
                Arc::new(config).into()
            });
        Ok(Tls { leading, standing_by, without_store })
    }
}
