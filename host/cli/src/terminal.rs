//! Printing. Data goes to standard output, and all else to standard error.

use std::{
    fmt::Display,
    io::{self, BufWriter, Write},
};

use anyhow::Result;
use comfy_table::{Table, presets};
pub(crate) use heddle_describe::{elapsed, joined, pairs};
use jiff::tz::TimeZone;
use serde::Serialize;

/// Users' and policies' text, with what a terminal would act on written out as escapes.
pub(crate) fn plain(text: &str) -> String {
    let reorders_text = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || reorders_text(c) {
            safe.extend(c.escape_default())
        } else {
            safe.push(c)
        }
    }
    safe
}

pub(crate) fn print(line: impl Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

pub(crate) fn tell(line: impl Display) {
    // There is nowhere left to report a failure to.
    let _ = writeln!(io::stderr(), "{line}");
}

pub(crate) fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let io_error = match error.downcast_ref() {
        Some(heddle_client::Error::Output(error)) => Some(error),
        _ => error.downcast_ref::<io::Error>(),
    };
    io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Prints `value` as JSON if asked to, and otherwise through `for_people`.
pub(crate) fn report<T: Serialize>(
    json: bool,
    value: &T,
    for_people: impl FnOnce(&T) -> Result<()>,
) -> Result<()> {
    if !json {
        return for_people(value);
    }
    let mut out = BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, value).map_err(io::Error::from)?;
    writeln!(out)?;
    Ok(out.flush()?)
}

pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    print(table.trim_fmt())
}

pub(crate) fn headed<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    table([header.map(str::to_uppercase)].into_iter().chain(rows))
}

/// Names and values, leaving out those with no value.
pub(crate) fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> Result<()> {
    let filled = fields.into_iter().filter(|(_, value)| !value.is_empty());
    table(filled.map(|(name, value)| [name.into(), value]))
}

/// In the local time zone, or nothing.
pub(crate) fn time(millis: impl Into<Option<u64>>) -> String {
    heddle_describe::time(millis, &TimeZone::system())
}
