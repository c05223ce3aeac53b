//! Puts the protocol's reports into words, so that the terminal and the dashboard say the same.
//! Nothing here is escaped: each of them does that in its own way.

pub mod job;
pub mod node;
pub mod policy;

use std::{collections::BTreeMap, fmt::Display};

use heddle_core::units;
use jiff::{Timestamp, tz::TimeZone};

pub fn joined<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn pairs<T: Display>(map: &BTreeMap<String, T>) -> String {
    joined(map.iter().map(|(key, value)| format!("{key}={value}")))
}

/// In `strftime`'s format, or nothing.
pub fn time_as(format: &str, millis: impl Into<Option<u64>>, zone: &TimeZone) -> String {
    let time = millis.into().and_then(|millis| Timestamp::from_millisecond(millis as i64).ok());
    time.map(|time| time.to_zoned_datetime(zone.clone()).strftime(format).to_string())
        .unwrap_or_default()
}

pub fn time(millis: impl Into<Option<u64>>, zone: &TimeZone) -> String {
    time_as("%F %T", millis, zone)
}

/// With commas, and with fractions only while they matter: `0.125`, `12.5`, `1,250`.
pub fn number(value: f64) -> String {
    if value < 1_000.0 {
        let scale = if value < 10.0 { 1e3 } else { 10.0 };
        return ((value * scale).round() / scale).to_string();
    }
    let whole = value.round();
    format!("{},{:03}", number((whole / 1e3).floor()), whole as u64 % 1_000)
}

/// From `started` until `ended`, or until now.
pub fn elapsed(started: impl Into<Option<u64>>, ended: Option<u64>) -> String {
    let ended = ended.unwrap_or_else(|| Timestamp::now().as_millisecond() as u64);
    started.into().map(|started| units::duration(ended.saturating_sub(started))).unwrap_or_default()
}

pub fn shortened(mut text: String, chars: usize) -> String {
    if let Some((end, _)) = text.char_indices().nth(chars) {
        text.replace_range(end.., "…");
    }
    text
}
