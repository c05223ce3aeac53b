//! Finds a script's `#SBATCH` lines, as `sbatch` does.

use clap::Parser;

use crate::{Layout, sbatch::Sbatch, srun};

pub const MAX_SCRIPT_BYTES: usize = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ScriptError {
    #[error(
        "a script must begin with a line such as #!/bin/bash; to run a program, write `heddle submit -- PROGRAM`"
    )]
    NoInterpreter,
    #[error("line {0}: {1}")]
    Line(usize, String),
    #[error("{0}")]
    Options(String),
}

pub struct Batch {
    /// With no byte-order mark, and with Unix's line endings.
    pub text: Vec<u8>,
    /// For `heddle submit`.
    pub flags: Vec<String>,
    pub layout: Layout,
    /// What was left out, though that changes no result.
    pub notes: Vec<String>,
}

/// A parser's complaint, without its advice on usage.
pub fn first_line(error: &clap::Error) -> String {
    let text = error.to_string();
    match (error.kind(), error.get(clap::error::ContextKind::InvalidArg)) {
        (clap::error::ErrorKind::UnknownArgument, Some(name))
            if name.to_string().starts_with('-') =>
        {
            format!("{name} is not supported; docs/slurm.md lists what is")
        }
        _ => text.lines().next().unwrap_or_default().trim_start_matches("error: ").into(),
    }
}

/// It may be in any encoding that leaves ASCII as it is, or in UTF-16 with a mark.
fn cleaned(bytes: &[u8]) -> Vec<u8> {
    let decoded =
        encoding_rs::Encoding::for_bom(bytes).map(|(encoding, _)| encoding.decode(bytes).0);
    let bytes = decoded.as_ref().map_or(bytes, |text| text.as_bytes());
    let has_newlines = bytes.contains(&b'\n');
    let lines = bytes.split(|&byte| byte == if has_newlines { b'\n' } else { b'\r' });
    let lines = lines
        .map(|line| line.strip_suffix(b"\r").unwrap_or(line))
        .skip_while(|line| line.trim_ascii().is_empty());
    let mut lines = Vec::from_iter(lines);
    lines.iter_mut().take(1).for_each(|first| *first = first.trim_ascii());
    lines.join(&b'\n')
}

fn words(directive: &[u8]) -> Result<Vec<String>, String> {
    let text = String::from_utf8_lossy(directive).replace('\u{a0}', " ");
    let words = shlex::split(&text).ok_or("a quote is not closed")?;
    let is_split = |[option, next]: &&[String; 2]| {
        option.starts_with("--")
            && (next.starts_with('=') || (option.ends_with('=') && !next.starts_with('-')))
    };
    if let Some([option, _]) = words.array_windows().find(is_split) {
        return Err(format!("{option} must have no space around its ="));
    }
    let stray = |word: &&String| {
        word.starts_with(['–', '—', '−']) || word.contains(['“', '”', '‘', '’', '\u{fffd}'])
    };
    match words.iter().find(stray) {
        Some(word) if word.contains('\u{fffd}') => {
            Err(format!("{word:?} is not UTF-8; save the script in that encoding"))
        }
        Some(word) => Err(format!("{word:?} has a typographic dash or quote; type a plain one")),
        None => Ok(words),
    }
}

/// A command that would fail. Most scripts would carry on, and then succeed with their work not done.
fn doubt(line: &[u8]) -> Option<String> {
    let words = shlex::split(str::from_utf8(line).ok()?.trim_end_matches('\\'))?;
    match words.split_first()? {
        (name, arguments) if name == "srun" => {
            Some(format!("srun: {}", srun::unknown_option(arguments)?))
        }
        (name, _) if ["sbatch", "salloc", "scancel", "squeue", "sacct"].contains(&&**name) => {
            Some(format!("Heddle has no {name}; docs/slurm.md says what takes its place"))
        }
        _ => None,
    }
}

/// What Heddle's flags are for one option of `sbatch`.
pub fn as_flags(option: &str) -> Option<Vec<String>> {
    let translate =
        |words: &[&str]| Sbatch::try_parse_from(words).ok()?.translate(false, &mut Vec::new()).ok();
    let (usual, mut flags) = (translate(&[])?.0, translate(&[option])?.0);
    flags.retain(|flag| !usual.contains(flag));
    Some(flags)
}

/// `is_array` says that a flag makes it one, whatever the script says.
pub fn read(bytes: &[u8], is_array: bool) -> Result<Batch, ScriptError> {
    let text = cleaned(bytes);
    if !text.starts_with(b"#!") {
        return Err(ScriptError::NoInterpreter);
    }
    let (mut all, mut notes, mut is_header) = (Vec::new(), Vec::new(), true);
    for (number, line) in (1..).zip(text.split(|&byte| byte == b'\n')) {
        let trimmed = line.trim_ascii();
        is_header &= trimmed.is_empty() || trimmed.starts_with(b"#");
        match trimmed.strip_prefix(b"#SBATCH") {
            Some(_) if !is_header => notes.push(format!(
                "line {number} follows a command, so it counts for nothing, as in Slurm"
            )),
            Some(_) if !line.starts_with(b"#") => {
                let cause = "Slurm would ignore this #SBATCH, since it is indented; move it to the margin, or write ##SBATCH";
                return Err(ScriptError::Line(number, cause.into()));
            }
            Some(directive) => {
                let words = words(directive).map_err(|cause| ScriptError::Line(number, cause))?;
                // By itself first, so that a complaint has its line.
                Sbatch::try_parse_from(&words)
                    .map_err(|error| ScriptError::Line(number, first_line(&error)))?;
                all.extend(words);
            }
            None if is_header
                && [&b"#PBS "[..], b"#BSUB ", b"#$ -"]
                    .iter()
                    .any(|mark| trimmed.starts_with(mark)) =>
            {
                return Err(ScriptError::Line(
                    number,
                    "this directive is another scheduler's; only #SBATCH is read".into(),
                ));
            }
            None => notes.extend(doubt(trimmed).map(|doubt| format!("line {number}: {doubt}"))),
        }
    }
    notes.truncate(3);
    let is_option = |name: &String| name.starts_with("SBATCH_");
    let names =
        std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()).filter(is_option);
    notes.extend(
        names.map(|name| format!("the variable {name} counts for nothing; write a #SBATCH line")),
    );
    let options =
        Sbatch::try_parse_from(all).map_err(|error| ScriptError::Options(first_line(&error)))?;
    let (flags, layout) = options.translate(is_array, &mut notes).map_err(ScriptError::Options)?;
    Ok(Batch { text, flags, layout, notes })
}
