//! Which host a command is meant for.

use std::{env, fs, io, path::PathBuf};

use etcetera::{BaseStrategy, base_strategy::Xdg};
use heddle_proto::{route::Route, tls, token::Ticket};

use crate::Error;

pub const SITE_FILE: &str = "/etc/heddle/client.toml";

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Site {
    /// The `HEDDLE_HOME` of this machine's host or relay.
    home: Option<PathBuf>,
}

fn variable(name: &str) -> Option<std::ffi::OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// `HEDDLE_HOME`, or else `heddle` in the XDG state folder.
pub fn home() -> Result<PathBuf, Error> {
    let default = || Some(Xdg::new().ok()?.state_dir()?.join("heddle"));
    let home = variable("HEDDLE_HOME").map(PathBuf::from).or_else(default);
    home.ok_or_else(|| {
        Error::Setting("cannot tell where Heddle's folder is; set HEDDLE_HOME".into())
    })
}

fn site_home() -> Result<Option<PathBuf>, Error> {
    let wrong = |cause: &dyn std::fmt::Display| Error::Setting(format!("{SITE_FILE}: {cause}"));
    match fs::read_to_string(SITE_FILE) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(wrong(&error)),
        Ok(text) => match toml::from_str(&text).map_err(|error| wrong(&error))? {
            Site { home } if home.as_ref().is_none_or(|home| home.is_absolute()) => Ok(home),
            _ => Err(wrong(&"home must be an absolute path")),
        },
    }
}

/// Puts the addresses in `HEDDLE_HOST`, if it is set, in place of the token's own.
pub fn with_given_hosts(mut ticket: Ticket) -> Result<Ticket, Error> {
    if let Some(hosts) = variable("HEDDLE_HOST") {
        let hosts = hosts.to_string_lossy().split(',').map(tls::address).collect::<Result<_, _>>();
        ticket.cluster.hosts =
            hosts.map_err(|cause| Error::Setting(format!("HEDDLE_HOST: {cause}")))?;
    }
    Ok(ticket)
}

/// The first that is set of `HEDDLE_TOKEN`, `HEDDLE_HOME` and the site's file, or else the user's own folder.
pub fn route() -> Result<Route, Error> {
    let is_local = variable("HEDDLE_HOME").is_some() && variable("HEDDLE_HOST").is_none();
    let mut token = variable("HEDDLE_TOKEN");
    if token.take_if(|token| is_local && !token.to_string_lossy().contains('.')).is_some() {
        tracing::warn!("HEDDLE_TOKEN holds no token, so this is for the host in HEDDLE_HOME");
    }
    if let Some(token) = token {
        let ticket = token
            .to_string_lossy()
            .parse()
            .map_err(|cause| Error::Setting(format!("HEDDLE_TOKEN: {cause}")))?;
        return with_given_hosts(ticket).map(Route::Remote);
    }
    // Falling back to a local host would send the job somewhere that the user did not mean.
    if variable("HEDDLE_HOST").is_some() {
        let cause = "HEDDLE_HOST needs HEDDLE_TOKEN too; an administrator makes one with `heddle token create --user NAME`";
        return Err(Error::Setting(cause.into()));
    }
    let site = if variable("HEDDLE_HOME").is_some() { None } else { site_home()? };
    site.map_or_else(home, Ok).map(Route::Local)
}
