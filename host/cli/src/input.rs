//! Reading what people type and save.

use std::{fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use heddle_core::units;
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use serde::de::DeserializeOwned;

const TEXT_BYTES: usize = 32 << 20;

/// Refuses a larger file without reading all of it.
pub(crate) fn read_bytes(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() <= limit, "{} is over the limit of {} MiB", path.display(), limit >> 20);
    Ok(bytes)
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = read_bytes(path, TEXT_BYTES)?;
    let (text, _, is_garbled) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_garbled, "{} is not UTF-8; save it again in that encoding", path.display());
    // A carriage return would otherwise stay in a script that spans lines, and break it.
    Ok(text.replace("\r\n", "\n"))
}

pub(crate) fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    toml::from_str(&read_text(path)?).map_err(|error| anyhow!("{}: {error}", path.display()))
}

pub(crate) fn pair(text: &str) -> Result<(String, String)> {
    let (key, value) =
        text.split_once('=').filter(|(key, _)| !key.is_empty()).context("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

pub(crate) fn counts(
    pairs: &[(String, String)],
) -> Result<std::collections::BTreeMap<String, u64>> {
    let count = |(name, amount): &(String, String)| {
        let not_whole =
            || format!("resource {name}={amount}: the amount must be a whole number, 0 or more");
        Ok((name.clone(), amount.trim().parse().ok().with_context(not_whole)?))
    };
    pairs.iter().map(count).collect()
}

/// Whether it is written as a date, and not as a length of time.
pub(crate) fn is_date(text: &str) -> bool {
    text.matches('-').count() >= 2
}

/// Without a zone it is local, and without a time it is the day's start.
pub(crate) fn date(text: &str) -> Result<u64> {
    let local = || text.parse::<DateTime>().and_then(|time| TimeZone::system().to_timestamp(time));
    let time = text.parse::<Timestamp>().or_else(|_| local()).ok();
    let millis = time.and_then(|time| time.as_millisecond().try_into().ok());
    millis.with_context(|| format!("{text:?} is not a time such as 2030-01-31T18:00"))
}

pub(crate) fn now() -> u64 {
    Timestamp::now().as_millisecond() as u64
}

/// A date, or how long ago.
pub(crate) fn past_time(text: &str) -> Result<u64> {
    if is_date(text) { date(text) } else { Ok(now().saturating_sub(units::parse_duration(text)?)) }
}

/// A date, or how long from now.
pub(crate) fn future_time(text: &str) -> Result<u64> {
    if is_date(text) {
        return date(text);
    }
    let delay = units::parse_duration(text);
    Ok(now()
        + delay.map_err(|cause| {
            anyhow::anyhow!("{cause}, or a date and time such as 2030-01-31T18:00")
        })?)
}
