//! Generates the protocol's code, with the attributes that give reports their JSON form.

use std::error::Error;

const FILES: [&str; 8] =
    ["job", "client", "report", "access", "master", "tunnel", "agent", "supervisor"];

const REPORTS: &str = "Resources Gpu TaskCounts Job StageStatus Attempt JobDetail Node JobEnd \
    Explanation PolicySetting PolicyInfo PolicyFault HeldJob CallTimes PolicyStatus Swap SubmitResponse \
    Queue QueueChanges QueueFile Identity Token NewToken AuditEntry MasterStatus MasterContact \
    TaskCount Holder PolicyChange Event UsageRow UsageReport SignInLink Session";
const STATES: &str = "Job.state StageStatus.state JobEnd.state Explanation.state";
const TIMES: &str = "Job.submitted Job.started Job.ended Job.deadline Attempt.started \
    Attempt.ended PolicyFault.at PolicyStatus.since Token.created Token.expires AuditEntry.at \
    Job.not_before Explanation.expected_start Holder.started PolicyChange.at Event.at UsageReport.since UsageReport.until SignInLink.expires";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=heddle");
    let descriptors = protox::compile(FILES.map(|name| format!("heddle/v1/{name}.proto")), ["."])?;
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors"), prost::Message::encode_to_vec(&descriptors))?;
    let paths = |names: &'static str| names.split(' ').map(|name| format!(".heddle.v1.{name}"));
    let mut builder = tonic_prost_build::configure()
        .codec_path("crate::codec::Codec")
        .btree_map(".")
        .bytes(".")
        .field_attribute(".heddle.v1.JobDetail.job", "#[serde(flatten)]")
        .field_attribute(".heddle.v1.MasterContact.master", "#[serde(flatten)]")
        .field_attribute(".heddle.v1.NewToken.about", "#[serde(flatten)]");
    for path in paths(REPORTS) {
        builder = builder.type_attribute(path, "#[derive(serde::Serialize)]");
    }
    for (fields, writer) in [(STATES, "state"), (TIMES, "time")] {
        for path in paths(fields) {
            let attribute = format!("#[serde(serialize_with = \"crate::json::{writer}\")]");
            builder = builder.field_attribute(path, attribute);
        }
    }
    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    Ok(builder.compile_fds_with_config(descriptors, config)?)
}
