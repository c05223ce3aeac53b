//! The values of Slurm's options, whose units differ from Heddle's.

use heddle_core::units::{DAY, HOUR, MINUTE, SECOND};
use jiff::{ZonedDateTime, civil::Time};

pub(crate) type Parsed<T> = Result<T, String>;

pub(crate) fn count(text: &str) -> Parsed<u32> {
    text.trim()
        .parse()
        .ok()
        .filter(|count| (1..=1_000_000).contains(count))
        .ok_or("it must be a whole number from 1 to 1000000".into())
}

/// Of a range, the least will do.
pub(crate) fn nodes(text: &str) -> Parsed<u32> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    count(most).and(count(least))
}

/// In milliseconds, where 0 is no limit.
pub(crate) fn time(text: &str) -> Parsed<u64> {
    if ["infinite", "unlimited", "-1"].contains(&&*text.to_lowercase()) {
        return Ok(0);
    }
    let units: &[u64] = match (text.matches('-').count(), text.matches(':').count()) {
        (0, 0..=1) => &[MINUTE, SECOND],
        (0, 2) => &[HOUR, MINUTE, SECOND],
        (1, 0..=2) if text.find(':').is_none_or(|colon| Some(colon) > text.find('-')) => {
            &[DAY, HOUR, MINUTE, SECOND]
        }
        _ => &[],
    };
    let parts = text
        .split(['-', ':'])
        .zip(units)
        .map(|(part, unit)| Some(u64::from(part.parse::<u32>().ok()?) * unit));
    let forms =
        "write minutes, minutes:seconds, hours:minutes:seconds, or days-hours[:minutes[:seconds]]";
    parts.sum::<Option<u64>>().filter(|_| !units.is_empty()).ok_or(forms.into())
}

/// In MiB, which is what a bare number means.
pub(crate) fn memory(text: &str) -> Parsed<u64> {
    let unit = if text.ends_with(|c: char| c.is_ascii_digit()) { "M" } else { "" };
    match heddle_core::units::parse_mib(&format!("{text}{unit}"))
        .map_err(|cause| cause.to_string())?
    {
        0 => Err("0, for all of a node's memory, is not supported; give a size".into()),
        mib => Ok(mib),
    }
}

#[derive(Clone, Default)]
pub(crate) struct Gpus {
    pub(crate) model: Option<String>,
    pub(crate) count: u32,
}

/// `2`, `a100:2` or `a100`.
pub(crate) fn gpus(text: &str) -> Parsed<Gpus> {
    let (model, count) = match text.rsplit_once(':') {
        _ if text.contains(',') => {
            return Err("GPUs of several models at once are not supported".into());
        }
        Some((model, count)) => (Some(model), count),
        None if text.starts_with(|c: char| c.is_ascii_digit()) => (None, text),
        None => (Some(text).filter(|model| !model.is_empty()), "1"),
    };
    let count = if count == "0" { 0 } else { self::count(count)? };
    Ok(Gpus { model: model.map(|model| model.replace('_', " ")), count })
}

/// A name with what follows it, as in `gpu:a100:2`.
pub(crate) fn resource(text: &str) -> Parsed<(String, Gpus)> {
    let (name, rest) = text
        .trim_start_matches("gres:")
        .trim_start_matches("gres/")
        .split_once(':')
        .unwrap_or((text, ""));
    Ok((name.into(), gpus(rest)?))
}

/// As flags.
pub(crate) fn dependency(text: &str) -> Parsed<String> {
    let (kind, ids) = text.split_once(':').unwrap_or(if text.parse::<u64>().is_ok() {
        ("afterany", text)
    } else {
        (text, "")
    });
    let flag = match kind {
        _ if text.contains('?') => return Err("alternatives with ? are not supported".into()),
        "afterok" => "after",
        "afterany" => "after-any",
        "afternotok" => "after-failed",
        _ => {
            return Err(format!(
                "{kind} is not supported, but afterok, afterany and afternotok are"
            ));
        }
    };
    if ids.split(':').any(|id| id.parse::<u64>().is_err()) {
        return Err("it takes the ids of whole jobs; a directive expands no variable, so give those to --after".into());
    }
    Ok(format!("--{flag}={}", ids.replace(':', ",")))
}

/// The value for `--signal`, and whether it is for the script itself.
pub(crate) fn signal(text: &str) -> Parsed<(String, bool)> {
    let (targets, rest) = text.split_once(':').unwrap_or(("", text));
    let (name, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
    let seconds: u16 = seconds.parse().map_err(|_| "write it as in B:USR1@300, with seconds")?;
    Ok((format!("{name}@{seconds}s"), targets.to_uppercase().contains('B')))
}

/// The value for `--not-before`.
pub(crate) fn begin(text: &str) -> Parsed<String> {
    let lower = text.to_lowercase();
    if let Some(delay) = lower.strip_prefix("now") {
        let delay = delay.strip_prefix('+').unwrap_or(delay);
        return Ok(if delay.ends_with(char::is_alphabetic) {
            delay.into()
        } else {
            format!("0{delay}s")
        });
    }
    let clock = match &*lower {
        "midnight" | "tomorrow" => "00:00",
        "noon" => "12:00",
        _ if text.contains('-') => return Ok(text.into()),
        other => other,
    };
    let next = |time: Time| {
        let now = ZonedDateTime::now();
        let today = now.with().time(time).build().ok()?;
        Some(if today > now { today } else { today.tomorrow().ok()? }.timestamp().to_string())
    };
    clock
        .parse()
        .ok()
        .filter(|_| clock.contains(':'))
        .and_then(next)
        .ok_or("write now+1hour, 16:00 or 2030-01-31T16:00".into())
}

/// A pattern for a file's name, in Heddle's placeholders.
pub(crate) fn pattern(text: &str, is_array: bool) -> Parsed<String> {
    // In Slurm, a backslash anywhere turns the placeholders off.
    if text.contains('\\') {
        return Ok(text.replace('\\', "").replace('%', "%%"));
    }
    let (mut result, mut rest) = (String::new(), text);
    while let Some((plain, after)) = rest.split_once('%') {
        let digits = after.find(|c: char| !c.is_ascii_digit()).unwrap_or(after.len());
        let (width, mut letters) =
            (after[..digits].parse().unwrap_or(0_usize).min(9), after[digits..].chars());
        result += plain;
        result += &match letters.next() {
            Some('j' | 'J') if is_array => "%j%7a".into(),
            Some('j' | 'J' | 'A') => format!("%{width}j"),
            Some('a') => format!("%{width}a"),
            Some('n' | 't') => "0".repeat(width.max(1)),
            Some('s') => "batch".into(),
            Some(letter @ ('x' | 'u' | 'N' | '%')) => format!("%{letter}"),
            _ => return Err(format!("{text:?} has a placeholder that is not supported")),
        };
        rest = letters.as_str();
    }
    // Heddle gives some bare names a meaning of their own.
    Ok(if ["none", "-"].contains(&text) { format!("./{text}") } else { result + rest })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_sizes_have_slurms_units() {
        let seconds = ["90", "10:30", "1:00:05", "2-12", "1-0:30", "1-00:00:01", "UNLIMITED"]
            .map(|text| time(text).unwrap() / 1_000);
        assert_eq!(seconds, [5_400, 630, 3_605, 216_000, 88_200, 86_401, 0]);
        assert!(
            ["", "1h", "1:2:3:4", "1:2-3", "1-2-3", "1.5"].iter().all(|text| time(text).is_err())
        );
        assert_eq!(
            ["4000", "4G", "2gb", "512mb"].map(|text| memory(text).unwrap()),
            [4_000, 4_096, 2_048, 512]
        );
    }
}
