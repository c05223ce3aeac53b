//! Headless Chromium, driven as a person would drive it.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use fantoccini::{Client, ClientBuilder, Locator, elements::Element};
use hyper_util::client::legacy::connect::HttpConnector;
use serde_json::{Value, json};

use crate::site::*;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
    --disable-component-update --disable-sync --disable-dev-shm-usage --hide-scrollbars --window-size=1280,900";

pub(crate) struct Browser {
    runtime: tokio::runtime::Runtime,
    client: Client,
    driver: Child,
}

impl Browser {
    pub(crate) fn new() -> Option<Self> {
        let driver = Command::new("chromedriver").arg("--port=0").stdout(Stdio::piped()).spawn();
        if lacks("Chromium and chromedriver", driver.is_ok()) {
            return None;
        }
        let mut driver = driver.unwrap();
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let port = lines
            .find_map(|line| Some(line.split_once("successfully on port ")?.1.replace('.', "")));
        let args =
            Vec::from_iter(FLAGS.split_whitespace().chain(is_root().then_some("--no-sandbox")));
        let wanted = json!({ "goog:chromeOptions": { "args": args }, "acceptInsecureCerts": true });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut builder = ClientBuilder::new(HttpConnector::new());
        builder.capabilities(wanted.as_object().unwrap().clone());
        let client = runtime
            .block_on(builder.connect(&format!("http://127.0.0.1:{}", port.unwrap())))
            .unwrap();
        Some(Self { runtime, client, driver })
    }

    pub(crate) fn open(&self, url: &str) {
        self.runtime.block_on(self.client.goto(url.trim())).unwrap();
    }

    pub(crate) fn run(&self, script: &str) -> Value {
        self.runtime.block_on(self.client.execute(script, Vec::new())).unwrap()
    }

    /// What a person sees in all that match.
    pub(crate) fn text(&self, selector: &str) -> String {
        let all = format!("document.querySelectorAll({})", json!(selector));
        let script = format!(
            "return [...{all}].filter(e => e.checkVisibility()).map(e => e.innerText ?? e.textContent).join('|')"
        );
        self.run(&script).as_str().unwrap().into()
    }

    #[track_caller]
    pub(crate) fn sees(&self, selector: &str, words: &str) {
        until(|| self.text(selector).contains(words));
    }

    /// Tries until it is there and takes the action, as the page may be changing.
    #[track_caller]
    fn act(
        &self,
        selector: &str,
        action: impl AsyncFn(Element) -> Result<(), fantoccini::error::CmdError>,
    ) {
        let attempt = async || action(self.client.find(Locator::Css(selector)).await?).await;
        until(|| self.runtime.block_on(attempt()).is_ok());
    }

    #[track_caller]
    pub(crate) fn click(&self, selector: &str) {
        self.act(selector, async |element| element.click().await);
    }

    #[track_caller]
    pub(crate) fn type_in(&self, selector: &str, keys: &str) {
        self.act(selector, async |element| element.send_keys(keys).await);
    }

    /// To whatever has the focus.
    pub(crate) fn press(&self, keys: &str) {
        self.runtime
            .block_on(async { self.client.active_element().await?.send_keys(keys).await })
            .unwrap();
    }

    pub(crate) fn agree(&self) {
        until(|| self.runtime.block_on(self.client.accept_alert()).is_ok());
    }

    /// Checks that the page fits that width. With `HEDDLE_SCREENSHOTS`, it saves a picture in that folder.
    pub(crate) fn look(&self, name: &str, width: u32) {
        let resize =
            |height| self.runtime.block_on(self.client.set_window_size(width, height)).unwrap();
        resize(900);
        until(|| self.run("return innerWidth") == width);
        let sizes = self.run("const e = document.documentElement; return [e.scrollWidth, innerWidth, e.offsetHeight + outerHeight - innerHeight]");
        assert_eq!([&sizes[0], &sizes[1]], [width, width], "{name}");
        if let Some(folder) = std::env::var_os("HEDDLE_SCREENSHOTS") {
            resize(sizes[2].as_u64().unwrap().clamp(500, 2_400) as u32);
            let path = std::path::Path::new(&folder).join(format!("{name}-{width}.png"));
            std::fs::write(path, self.runtime.block_on(self.client.screenshot()).unwrap()).unwrap();
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let page = self
                .runtime
                .block_on(self.client.execute("return document.body.innerText", Vec::new()));
            eprintln!("--- the page\n{page:?}");
        }
        let _ = self.runtime.block_on(self.client.clone().close());
        let _ = self.driver.kill().and_then(|()| self.driver.wait());
    }
}
