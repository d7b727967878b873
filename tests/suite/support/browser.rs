//! Drives headless Chromium through its DevTools pipe.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Stdio},
    sync::mpsc,
    thread,
};

use crate::support::*;

pub struct Browser {
    chromium: Child,
    messages: mpsc::Receiver<Value>,
    last_id: u64,
    /// The page's session, once it is open.
    session: Value,
    _profile: tempfile::TempDir,
}

impl Browser {
    /// With `None`, the calling test has been reported as skipped.
    pub fn open(url: &str) -> Option<Self> {
        has_programs(&["chromium"]).then_some(())?;
        let profile = tempfile::tempdir().unwrap();
        let mut command = command("sh -c");
        // Chromium reads commands from descriptor 3, and answers on 4.
        command
            .arg(r#"exec chromium "$@" 3<&0 4>&1 > /dev/null 2>&1"#)
            .arg("chromium");
        command.args(
            "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run --lang=en-US \
             --disable-background-networking --disable-component-update --disable-sync"
                .split_whitespace(),
        );
        command.args(
            rustix::process::geteuid()
                .is_root()
                .then_some("--no-sandbox"),
        );
        command.arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        let mut chromium = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();

        let (output, (sender, messages)) = (
            BufReader::new(chromium.stdout.take().unwrap()),
            mpsc::channel(),
        );
        thread::spawn(move || {
            let mut messages = output.split(0).map_while(Result::ok);
            messages
                .try_for_each(|message| sender.send(serde_json::from_slice(&message).ok()?).ok())
        });
        let mut browser = Self {
            chromium,
            messages,
            last_id: 0,
            session: Value::Null,
            _profile: profile,
        };
        let page = browser.call("Target.createTarget", json!({"url": url}));
        let attach = json!({"targetId": page["targetId"], "flatten": true});
        browser.session = browser.call("Target.attachToTarget", attach)["sessionId"].take();
        browser.resize(1280);
        Some(browser)
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut call = json!({"id": self.last_id, "method": method, "params": params});
        if self.session.is_string() {
            call["sessionId"] = self.session.clone();
        }
        write!(self.chromium.stdin.as_mut().unwrap(), "{call}\0").unwrap();
        loop {
            let mut message = self
                .messages
                .recv_timeout(PATIENCE)
                .expect("Chromium answers");
            if message["id"] == self.last_id {
                return message["result"].take();
            }
        }
    }

    pub fn resize(&mut self, width: u32) {
        let size = json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", size);
    }

    /// `scheme` is `light` or `dark`.
    pub fn prefer(&mut self, scheme: &str) {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.call("Emulation.setEmulatedMedia", features);
    }

    /// The value of a JavaScript expression. It is null if the expression throws.
    pub fn evaluate(&mut self, expression: &str) -> Value {
        let params = json!({"expression": expression, "returnByValue": true});
        let mut answer = self.call("Runtime.evaluate", params);
        answer
            .pointer_mut("/result/value")
            .map(Value::take)
            .unwrap_or_default()
    }

    /// The text that a reader sees in the first element that matches.
    pub fn text(&mut self, selector: &str) -> String {
        let text = self.evaluate(&format!(
            "document.querySelector({}).innerText",
            json!(selector)
        ));
        text.as_str().unwrap_or_default().to_owned()
    }

    pub async fn until_text(&mut self, selector: &str, part: &str) {
        eventually(&format!("{selector} shows {part}"), async || {
            self.text(selector).contains(part)
        })
        .await;
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.chromium.kill();
        let _ = self.chromium.wait();
    }
}
