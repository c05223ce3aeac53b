//! What a policy prints, whether through `log` or to its standard streams.

use std::collections::VecDeque;

use heddle_core::{Instant, units::MINUTE};

use crate::guest::{LINE_BYTES, clipped};

/// Enough for a traceback.
const LINES_KEPT: usize = 40;

#[derive(Default)]
pub(crate) struct Output {
    pub(crate) policy: String,
    /// Bytes in a minute.
    limit: u64,
    pub(crate) dropped_lines: u64,
    last_lines: VecDeque<String>,
    unfinished: Vec<u8>,
    /// The current minute, and the bytes printed in it.
    printed: (u64, u64),
}

/// Quotes are harmless in a log, and tracebacks are full of them.
fn escaped(line: &str) -> String {
    line.chars().flat_map(|c| c.escape_debug().skip(matches!(c, '"' | '\'').into())).collect()
}

impl Output {
    pub(crate) fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    pub(crate) fn print(&mut self, now: Instant, line: String) {
        let line = clipped(line);
        if self.printed.0 != now / MINUTE {
            self.printed = (now / MINUTE, 0);
        }
        // Each line has a cost of its own, so that empty ones are not free.
        self.printed.1 += line.len() as u64 + 64;
        if self.printed.1 <= self.limit {
            tracing::info!(target: "policy", policy = ?self.policy, "{}", escaped(&line));
        } else {
            self.dropped_lines += 1;
        }
        if self.last_lines.len() == LINES_KEPT {
            self.last_lines.pop_front();
        }
        self.last_lines.push_back(line);
    }

    pub(crate) fn write(&mut self, now: Instant, bytes: &[u8]) {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            let line = part.strip_suffix(b"\n");
            // One byte more than fits shows that the line was cut.
            let room = (LINE_BYTES + 1).saturating_sub(self.unfinished.len());
            self.unfinished.extend(line.unwrap_or(part).iter().take(room));
            if line.is_some() {
                let line = std::mem::take(&mut self.unfinished);
                self.print(now, String::from_utf8_lossy(&line).into());
            }
        }
    }

    pub(crate) fn last_lines(&self) -> Vec<String> {
        let unfinished = Some(String::from_utf8_lossy(&self.unfinished).into_owned());
        self.last_lines.iter().cloned().chain(unfinished.filter(|line| !line.is_empty())).collect()
    }
}
