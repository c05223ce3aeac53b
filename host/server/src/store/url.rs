//! Where a PostgreSQL store is, and how the connection to it is protected.

use std::{net::IpAddr, str::FromStr};

use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_postgres::{
    Config,
    config::{Host, SslMode, TargetSessionAttrs},
};
use tokio_postgres_rustls::MakeRustlsConnect;

/// It may hold a password, so neither it nor any error about it repeats the text.
#[derive(Clone)]
pub struct Url {
    pub(super) config: Config,
    pub(super) tls: MakeRustlsConnect,
}

fn is_on_this_machine(host: &Host) -> bool {
    match host {
        Host::Unix(_) => true,
        Host::Tcp(name) => {
            name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        }
    }
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (start, query) = text.trim().split_once('?').unwrap_or((text.trim(), ""));
        if !start.starts_with("postgres://") && !start.starts_with("postgresql://") {
            return Err(
                "the store must be written postgres://USER@HOST/DATABASE; leave it out for SQLite"
                    .into(),
            );
        }
        if start.matches('@').count() > 1 {
            return Err(
                "the store's URL has two @; in a password, write it as %40, or use PGPASSWORD"
                    .into(),
            );
        }
        // The driver knows neither `sslrootcert` nor the modes that check a certificate.
        let (mut mode, mut authority, mut rest) = (None, None, Vec::new());
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sslmode", value)) => mode = Some(value),
                Some(("sslrootcert", path)) => {
                    authority = Some(path).filter(|&path| path != "system")
                }
                _ => rest.push(pair),
            }
        }
        let parsed = format!("{start}?{}", rest.join("&")).parse();
        let mut config: Config = parsed.map_err(|cause| {
            format!("the store's URL is wrong: {}", heddle_proto::route::root_cause(&cause))
        })?;
        let is_local = config.get_hosts().iter().all(is_on_this_machine)
            && config.get_hostaddrs().iter().all(IpAddr::is_loopback);
        let wants_tls = match mode {
            None => !is_local || authority.is_some(),
            Some("disable") => false,
            Some("require" | "verify-full") => true,
            Some(_) => return Err("the store's sslmode must be verify-full or disable".into()),
        };
        let mut roots = RootCertStore::empty();
        if wants_tls {
            roots.add_parsable_certificates(match authority {
                Some(path) => CertificateDer::pem_file_iter(path)
                    .and_then(Iterator::collect)
                    .map_err(|cause| format!("cannot read {path}: {cause}"))?,
                None => rustls_native_certs::load_native_certs().certs,
            });
        }
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        config.ssl_mode(if wants_tls { SslMode::Require } else { SslMode::Disable });
        // Of several servers, only the primary will do. A dead one must leave time to try the next.
        config
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            .connect_timeout(std::time::Duration::from_secs(1));
        let tls = heddle_proto::tls::client_config(roots).map_err(|cause| cause.to_string())?;
        Ok(Self { config, tls: MakeRustlsConnect::new(tls) })
    }
}

impl Url {
    /// What to check when no connection can be made.
    pub(super) fn advice(&self) -> &'static str {
        match self.config.get_ssl_mode() {
            SslMode::Disable => "",
            _ => {
                ". It must offer TLS, with a certificate from an authority that this machine trusts or \
                  that ?sslrootcert=FILE names; ?sslmode=disable goes without"
            }
        }
    }
}
