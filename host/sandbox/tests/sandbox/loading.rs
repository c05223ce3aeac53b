use std::process::Command;

use heddle_sandbox::Source;

use crate::rig::*;

fn refusal(bytes: &[u8]) -> String {
    SANDBOX
        .compile(Source::Component(bytes))
        .and_then(|program| program.manifest())
        .unwrap_err()
        .to_string()
}

#[test]
fn each_wrong_file_is_refused_with_its_cause() {
    let wat = |text| wat::parse_str(text).unwrap();
    let cases = [
        (Vec::new(), "not WebAssembly"),
        (b"#!/bin/sh".to_vec(), "not WebAssembly"),
        (wat("(module)"), "module, not a component"),
        (heddle_builtin::FIFO[..1_000].to_vec(), "not a valid component"),
        (wat("(component)"), "not a Heddle policy"),
        (wat(r#"(component (import "heddle:scheduler/cluster@0.2.0" (instance)))"#), "@0.2.0"),
        (wat(r#"(component (import "my:own/thing@1.0.0" (instance)))"#), "it imports my:own/thing"),
        (vec![0; heddle_sandbox::MAX_COMPONENT_BYTES + 1], "at most 64 MiB"),
    ];
    for (bytes, cause) in cases {
        let message = refusal(&bytes);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn settings_are_checked_by_name_and_by_value() {
    let refusal = |given| FIFO.start(&settings(given)).err().unwrap().to_string();
    assert_eq!(refusal("strct=true"), "it has no setting \"strct\"; it takes strict");
    assert!(refusal("strict=maybe").contains("strict=maybe"));
}

#[test]
fn the_built_in_components_match_their_sources() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/build-policies");
    assert!(Command::new(script).arg("--check").status().unwrap().success());
}
