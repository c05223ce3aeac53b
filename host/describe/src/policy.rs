//! Policies, and swaps of them.

use heddle_proto::{PolicyChange, Swap};

use crate::{joined, pairs};

pub fn short(sha256: &str) -> &str {
    sha256.get(..12).unwrap_or(sha256)
}

pub fn title(name: &String, with: &[String]) -> String {
    [std::slice::from_ref(name), with].concat().join(" with ")
}

pub fn swap(swap: &Swap) -> String {
    let describe = |title: &str, sha256, settings| {
        format!(
            "{title} ({})",
            joined([short(sha256), &pairs(settings)].into_iter().filter(|part| !part.is_empty()))
        )
    };
    let new = describe(&title(&swap.name, &swap.with), &swap.sha256, &swap.settings);
    let old = describe(&swap.replaced, &swap.replaced_sha256, &swap.replaced_settings);
    if new == old {
        format!("{new} was running already, and has been started afresh")
    } else {
        format!("{new} has replaced {old}")
    }
}

/// What follows the policy's name.
pub fn change(PolicyChange { kind, user, detail, .. }: &PolicyChange) -> String {
    match (&**kind, user) {
        ("policy-set", Some(user)) => format!("was set by {user}, {detail}"),
        (_, Some(user)) => format!("was brought back by {user}, {detail}"),
        (_, None) => format!("failed, and {detail}"),
    }
}
