//! `heddle policy build`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use cargo_metadata::Message;
use heddle_sandbox::{Limits, Sandbox, Source};

const TARGET: &str = "wasm32-unknown-unknown";

/// Builds the crate in `dir`, wraps it as a component, and checks that a host would load it.
pub(crate) fn rust_policy(dir: &Path) -> Result<PathBuf> {
    let manifest = dir.join("Cargo.toml").canonicalize();
    let manifest =
        manifest.with_context(|| format!("there is no Cargo.toml in {}", dir.display()))?;
    let run = |program: &str, args: &[&str]| {
        let output =
            Command::new(program).args(args).current_dir(dir).stderr(Stdio::inherit()).output();
        output.with_context(|| format!("cannot run {program}; install Rust from https://rustup.rs"))
    };
    let libraries = run("rustc", &["--print", "target-libdir", "--target", TARGET])?.stdout;
    let has_target = Path::new(String::from_utf8_lossy(&libraries).trim()).is_dir();
    ensure!(has_target, "Rust lacks its WebAssembly target; run `rustup target add {TARGET}`");

    let format = "--message-format=json-render-diagnostics";
    let built = run("cargo", &["build", "--release", "--lib", "--target", TARGET, format])?;
    ensure!(built.status.success(), "the build failed");
    let files =
        Message::parse_stream(&built.stdout[..]).flatten().filter_map(|message| match message {
            Message::CompilerArtifact(built) if built.manifest_path == manifest => {
                Some(built.filenames)
            }
            _ => None,
        });
    let module = files.flatten().find(|file| file.extension() == Some("wasm"));
    let module = module
        .context("the build made no .wasm file; under [lib], set crate-type = [\"cdylib\"]")?;

    let component = heddle_sandbox::make_component(&fs::read(&module)?)?;
    Sandbox::new(Limits::default())?.compile(Source::Component(&component))?.manifest()?;
    let path = module.with_extension("component.wasm");
    fs::write(&path, component).with_context(|| format!("cannot write {path}"))?;
    Ok(path.into())
}
