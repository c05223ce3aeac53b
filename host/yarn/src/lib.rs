//! Reads `capacity-scheduler.xml` and `fair-scheduler.xml` as Heddle's queue tree.
//!
//! Two rules hold throughout. Every setting is either carried over or listed in the notes. And
//! where something about access cannot be carried over, the result is narrower, never wider.

mod access;
mod amounts;
mod capacity;
mod fair;
mod mappings;
mod placement;
mod properties;

use heddle_core::{QueueError, QueueFile, QueueTree, RuleTable};
use roxmltree::{Document, Node};

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("it is not well-formed XML: {0}")]
    Xml(#[from] roxmltree::Error),
    #[error("its top element is <{0}>, and not <configuration> or <allocations>")]
    Kind(String),
    #[error("it includes other files, which may restrict access; paste them in first")]
    Include,
    #[error("{setting}: {cause}")]
    Setting { setting: String, cause: String },
    #[error(transparent)]
    Tree(#[from] QueueError),
}

fn invalid(setting: impl ToString, cause: impl ToString) -> ImportError {
    ImportError::Setting { setting: setting.to_string(), cause: cause.to_string() }
}

/// A setting that was left out, or that means something a little different now.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Note {
    pub setting: String,
    pub reason: String,
}

#[derive(Debug, Default)]
pub struct Import {
    /// The built-in policy that does what the file's scheduler did.
    pub policy: &'static str,
    pub file: QueueFile,
    pub notes: Vec<Note>,
}

impl Import {
    /// Whether the queue that the rule's pattern leads below is there.
    fn can_follow(&self, rule: &RuleTable) -> bool {
        rule.fixed_parent().is_none_or(|parent| self.file.queue.iter().any(|q| q.name == parent))
    }

    fn note(&mut self, setting: impl ToString, reason: impl ToString) {
        self.notes.push(Note { setting: setting.to_string(), reason: reason.to_string() });
    }
}

pub fn import(xml: &str) -> Result<Import, ImportError> {
    // A blank line before the declaration is a common slip.
    let document = Document::parse(xml.trim_start())?;
    if document.descendants().any(|node| node.tag_name().name() == "include") {
        return Err(ImportError::Include);
    }
    let top = document.root_element();
    let import = match top.tag_name().name() {
        "configuration" => capacity::read(top),
        "allocations" => fair::read(top),
        other => Err(ImportError::Kind(other.into())),
    }?;
    QueueTree::new(import.file.clone())?;
    Ok(import)
}

fn elements<'a, 'x>(parent: Node<'a, 'x>) -> impl Iterator<Item = Node<'a, 'x>> + Clone {
    parent.children().filter(Node::is_element)
}

/// Untrimmed, since a space means something in an access list. A comment may split it.
fn text(element: Node<'_, '_>) -> String {
    element.children().filter(Node::is_text).filter_map(|part| part.text()).collect()
}

/// Heddle's name for a queue that YARN calls `root.a.b`.
fn short(path: &str) -> &str {
    path.strip_prefix("root.").unwrap_or(path)
}

fn parse<T: std::str::FromStr>(setting: &str, value: &str) -> Result<T, ImportError> {
    let parsed = value.trim().to_ascii_lowercase().parse();
    parsed.map_err(|_| invalid(setting, format!("cannot read {:?}", value.trim())))
}

/// Why a setting that both schedulers have is not carried over.
fn reason_for(key: &str) -> &'static str {
    let key = key.to_ascii_lowercase();
    let reasons = [
        ("administer", "queues have no administrators, so this list grants nothing"),
        ("amshare", "give the root queue a `master-percent`, which is 10 by default"),
        ("am-resource", "it is a queue's `master-percent`, whatever the label"),
        ("preemption", "preemption is off; `preempt = true` turns it on, with no timeout"),
        ("locality", "waits are times, not missed heartbeats: see node-wait and rack-wait"),
        ("resource-calculator", "CPUs, memory and GPUs always count"),
        ("label", "give the nodes labels, and each queue its `nodes`; until then it may use any"),
    ];
    let known = reasons.into_iter().find(|(part, _)| key.contains(part));
    known.map_or("Heddle has no such setting", |(_, reason)| reason)
}
