//! The running policy, and the form that compares, swaps and rolls back.

use std::collections::BTreeMap;

use askama::Template;
use axum::{body::Bytes, extract::Multipart};
use heddle_core::units;
use heddle_describe::{number, pairs, policy as words};
use heddle_proto::{
    CompareRequest, Comparison, Empty, PolicyInfo, PolicySetting, PolicySource, PolicyStatus,
    SetPolicyRequest, policy_source::Policy,
};
use tonic::Code;

use crate::{
    figures::count,
    visit::{Done, Page, Refusal, Visit, render},
};

const FAULTS_SHOWN: usize = 10;
/// The choice that stands for an uploaded file. No built-in can have this name.
const FILE: &str = ".file";

#[derive(Template)]
#[template(path = "policy.html")]
struct PolicyPage {
    visit: Visit,
    status: PolicyStatus,
    is_admin: bool,
}

pub(crate) async fn page(visit: Visit) -> Page {
    let status = visit.policies().show(Empty {}).await?.into_inner();
    render(&PolicyPage { is_admin: visit.identity().await?.admin, visit, status })
}

#[derive(Template)]
#[template(path = "chooser.html")]
struct Chooser {
    policies: Vec<PolicyInfo>,
    status: PolicyStatus,
    is_admin: bool,
}

impl Chooser {
    fn is_main(&self, policy: &PolicyInfo) -> bool {
        policy.sha256 == self.status.sha256
    }

    /// What is in force for it, unless that is the default.
    fn given(&self, policy: &PolicyInfo, setting: &PolicySetting) -> &str {
        let name = match self.is_main(policy) {
            true => setting.name.clone(),
            false => format!("{}.{}", policy.name, setting.name),
        };
        self.status
            .settings
            .get(&name)
            .filter(|value| **value != setting.default)
            .map_or("", |value| value)
    }
}

/// Apart from the page, which must not wait for the built-ins to be compiled.
pub(crate) async fn chooser(visit: Visit) -> Page {
    let mut policies = visit.policies().list(Empty {}).await?.into_inner().policies;
    policies.retain(|policy| policy.built_in);
    let status = visit.policies().show(Empty {}).await?.into_inner();
    render(&Chooser { policies, status, is_admin: visit.identity().await?.admin })
}

fn invalid(message: impl Into<String>) -> Refusal {
    Refusal::new(Code::InvalidArgument, message)
}

/// Fields named `with:P` are add-ons, and those named `set:P:K` are settings.
async fn read_form(visit: &Visit, mut form: Multipart) -> Result<CompareRequest, Refusal> {
    // The host would refuse it anyway, but only after all of the file had been taken in.
    let me = visit.identity().await?;
    if !me.admin {
        let message = format!("only an administrator may do that, and {} is not one", me.user);
        return Err(Refusal::new(Code::PermissionDenied, message));
    }
    let (mut fields, mut file) = (BTreeMap::new(), Bytes::new());
    while let Some(field) = form.next_field().await? {
        match field.name().unwrap_or_default().to_owned() {
            name if name == "file" => file = field.bytes().await?,
            name => _ = fields.insert(name, field.text().await?.trim().to_owned()),
        }
    }
    let text = |name| fields.get(name).map_or("", String::as_str);
    let (main, with) = (
        text("policy"),
        Vec::from_iter(fields.keys().filter_map(|name| name.strip_prefix("with:"))),
    );
    let with = Vec::from_iter(with.into_iter().filter(|add_on| *add_on != main));
    let mut settings = BTreeMap::new();
    for (name, value) in fields.iter().filter(|(_, value)| !value.is_empty()) {
        match name.strip_prefix("set:").and_then(|rest| rest.split_once(':')) {
            Some((policy, key)) if policy == main => settings.insert(key.into(), value.clone()),
            Some((policy, key)) if with.contains(&policy) => {
                settings.insert(format!("{policy}.{key}"), value.clone())
            }
            _ => None,
        };
    }
    for line in text("settings").lines().filter(|line| main == FILE && !line.trim().is_empty()) {
        let (key, value) =
            line.split_once('=').ok_or_else(|| invalid(format!("write {line:?} as KEY=VALUE")))?;
        settings.insert(key.trim().into(), value.trim().into());
    }
    let source = |policy| PolicySource { policy: Some(policy) };
    let main = match main {
        FILE if file.is_empty() => return Err(invalid("choose a .wasm file first")),
        FILE => Policy::Component(file),
        name => Policy::BuiltIn(name.into()),
    };
    let with = with.into_iter().map(|name| source(Policy::BuiltIn(name.into()))).collect();
    let span_ms =
        units::parse_duration(text("span")).map_err(|cause| invalid(cause.to_string()))?;
    Ok(CompareRequest {
        policy: Some(SetPolicyRequest { main: Some(source(main)), with, settings }),
        span_ms,
    })
}

#[derive(Template)]
#[template(path = "comparison.html")]
struct ComparisonTable {
    comparison: Comparison,
}

pub(crate) async fn compare(visit: Visit, form: Multipart) -> Page {
    let request = read_form(&visit, form).await?;
    render(&ComparisonTable { comparison: visit.policies().compare(request).await?.into_inner() })
}

pub(crate) async fn swap(visit: Visit, form: Multipart) -> Page {
    let request = read_form(&visit, form).await?.policy.unwrap_or_default();
    render(&Done(words::swap(visit.policies().set(request).await?.get_ref())))
}

pub(crate) async fn roll_back(visit: Visit) -> Page {
    render(&Done(words::swap(visit.policies().rollback(Empty {}).await?.get_ref())))
}
