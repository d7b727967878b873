//! What the tests share.

pub mod api_server;
pub mod browser;

use std::{net::SocketAddr, process::Command};

pub use pdproxy_testkit::{
    harness::*,
    sim::{Api, Fault, Leg, Mode, Role, Sim, SimConfig, zmtp::Zmtp},
};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::{net::TcpStream, time::timeout};

pub const BINARY: &str = env!("CARGO_BIN_EXE_pdproxy");
pub const MODES: [Mode; 2] = [Mode::Read, Mode::Write];
pub const ALL_MODES: [Mode; 5] = [
    Mode::Read,
    Mode::Write,
    Mode::NixlPull,
    Mode::NixlPush,
    Mode::Mooncake,
];
pub const COMPLETIONS: &str = "POST /v1/completions";
pub const CACHE: &str = "--cache-tokens 1000000";

/// Only the kernel tests load eBPF, each in a cgroup of its own.
pub fn binary_with_default_policies() -> Command {
    let mut command = Command::new(BINARY);
    command.args(["--ebpf", "off", "--shards", "2"]);
    // Developers often have these set, and the proxy warns about them.
    command.env_remove("RUST_LOG").env_remove("OPENAI_API_KEY");
    command
}

/// With round robin, a test knows which worker is next.
pub fn binary() -> Command {
    let mut command = binary_with_default_policies();
    command.args(["--policy", "round_robin"]);
    command
}

pub async fn proxy(flags: &str) -> Proxy {
    Proxy::spawn(binary(), Ports::free(), flags).started().await
}

/// One worker for each entry, which holds its flags.
pub async fn cluster(mode: Mode, prefill: &[&str], decode: &[&str], flags: &str) -> Cluster {
    Cluster::launch(binary(), Layout::new(mode, prefill, decode), flags)
        .await
        .ready()
        .await
}

pub async fn pair(mode: Mode, flags: &str) -> Cluster {
    cluster(mode, &[""], &[""], flags).await
}

/// A cluster with the default policies and routing headers.
pub async fn routed(mode: Mode, prefill: &[&str], decode: &[&str], flags: &str) -> Cluster {
    let (layout, flags) = (
        Layout::new(mode, prefill, decode),
        format!("--routing-headers {flags}"),
    );
    Cluster::launch(binary_with_default_policies(), layout, &flags)
        .await
        .ready()
        .await
}

/// The slot and the reason in a routing header.
pub fn placed(reply: &Reply, role: &str) -> (String, String) {
    let header = reply
        .header(&format!("x-pdproxy-{role}"))
        .expect("the header is there");
    let mut parts = header.split("; ");
    let (slot, reason) = (parts.next().unwrap(), parts.next().unwrap());
    (
        slot.to_owned(),
        reason.strip_prefix("reason=").unwrap().to_owned(),
    )
}

pub async fn prefill_of(cluster: &Cluster, api: Api, body: &Value) -> (String, String) {
    let reply = cluster.proxy.post(api.path(), body).await;
    let placement = placed(&reply, "prefill");
    assert_eq!(reply.generated().await.text, expected_text(api, body, 5));
    placement
}

pub fn legs(sim: &Sim) -> Vec<Leg> {
    sim.observed().legs()
}

pub fn last_leg(sim: &Sim) -> Leg {
    legs(sim).pop().expect("the worker has had a leg")
}

pub fn leg_count(sims: &[Sim]) -> usize {
    sims.iter().map(|sim| legs(sim).len()).sum()
}

pub async fn until_legs(sim: &Sim, count: usize) {
    eventually(&format!("the worker has had {count} legs"), async || {
        legs(sim).len() >= count
    })
    .await;
}

pub async fn until_blocks_held(sim: &Sim) {
    eventually("the worker holds blocks", async || {
        sim.observed().blocks_used.get() > 0
    })
    .await;
}

/// Once a second reading has begun, one that began after this call has been taken in.
pub async fn until_read_again(sim: &Sim) {
    let scrapes = sim.observed().scrapes.get();
    eventually("its metrics are read", async || {
        sim.observed().scrapes.get() >= scrapes + 2
    })
    .await;
}

pub async fn workers(proxy: &Proxy) -> Vec<Value> {
    serde_json::from_value(proxy.get("/workers").await.json().await["workers"].take()).unwrap()
}

pub async fn until_state(proxy: &Proxy, sim: &Sim, state: &str) {
    let url = format!("://{}", sim.config.address());
    let is_it =
        |worker: &Value| worker["url"].as_str().unwrap().contains(&url) && worker["state"] == state;
    eventually(&format!("{url} is {state}"), async || {
        workers(proxy).await.iter().any(is_it)
    })
    .await;
}

/// The worker's path in the worker API.
pub fn path_of(sim: &Sim) -> String {
    format!("/workers/{}", sim.config.address())
}

pub async fn entry_of(proxy: &Proxy, sim: &Sim) -> Value {
    proxy.get(&path_of(sim)).await.json().await
}

/// Waits until the worker API gives this value for one member of the worker's entry.
pub async fn until_entry(proxy: &Proxy, sim: &Sim, member: &str, value: impl Into<Value>) {
    let value = value.into();
    eventually(&format!("{member} is {value}"), async || {
        entry_of(proxy, sim).await[member] == value
    })
    .await;
}

/// Makes an edit that must succeed, and returns its answer.
pub async fn edit(proxy: &Proxy, line: &str, body: Value) -> Value {
    let reply = proxy.send(line, &[], body.to_string()).await;
    let (status, answer) = (reply.status, reply.json().await);
    assert_eq!(status, 200, "{line}: {answer}");
    answer
}

pub async fn drain_by_api(proxy: &Proxy, sim: &Sim) {
    edit(proxy, &format!("POST {}/drain", path_of(sim)), Value::Null).await;
}

pub async fn undrain(proxy: &Proxy, sim: &Sim) {
    edit(
        proxy,
        &format!("POST {}/undrain", path_of(sim)),
        Value::Null,
    )
    .await;
}

/// Asserts that the answer is the one that a single worker would give.
pub async fn right_answer(proxy: &Proxy, api: Api, body: &Value, tokens: u64) -> Generated {
    let generated = proxy.post(api.path(), body).await.generated().await;
    assert_eq!(generated.text, expected_text(api, body, tokens), "{api:?}");
    generated
}

/// A stream that stays open until it is dropped, if its decode worker takes any time over a token.
pub async fn endless_stream(proxy: &Proxy) -> Reply {
    let reply = proxy
        .post(
            "/v1/completions",
            &request_body(Api::Completions, "a", 1_000_000, true),
        )
        .await;
    assert_eq!(reply.status, 200);
    reply
}

/// Sends bytes as they are, on a connection that stays open until dropped.
pub async fn raw(address: SocketAddr, bytes: impl AsRef<[u8]>) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(bytes.as_ref()).await.unwrap();
    stream
}

/// A completion whose client leaves when the connection is dropped.
pub async fn begin(proxy: &Proxy, tokens: u64, stream: bool) -> TcpStream {
    let body = request_body(Api::Completions, "hello", tokens, stream).to_string();
    raw(
        proxy.ports.clients,
        format!(
            "{COMPLETIONS} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        ),
    )
    .await
}

/// All that comes until the peer closes or resets.
pub async fn until_closed(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = timeout(PATIENCE, stream.read_to_end(&mut bytes))
        .await
        .expect("the connection is closed");
    String::from_utf8_lossy(&bytes).into_owned()
}

pub async fn register(proxy: &Proxy, payload: &Value) -> Zmtp {
    let mut socket = Zmtp::dealer(proxy.ports.discovery).await.unwrap();
    socket
        .send(&rmp_serde::to_vec(payload).unwrap())
        .await
        .unwrap();
    socket
}

/// A copy of the binary that a user other than root can reach.
pub struct Nobody(tempfile::TempDir);

impl Nobody {
    pub fn new() -> Self {
        use std::{fs, os::unix::fs::PermissionsExt};
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
        // Another thread's fork could inherit a descriptor of ours, and make the copy busy.
        assert!(
            Command::new("cp")
                .arg(BINARY)
                .arg(folder.path())
                .status()
                .unwrap()
                .success()
        );
        Self(folder)
    }

    pub fn path(&self) -> std::path::PathBuf {
        self.0.path().join("pdproxy")
    }

    /// Has `setpriv` run it as that user, with a list of capabilities such as `-all,+bpf`.
    pub fn command(&self, mut setpriv: Command, capabilities: &str) -> Command {
        setpriv.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
        setpriv.args(
            ["--bounding-set", "--inh-caps", "--ambient-caps"]
                .map(|set| format!("{set}={capabilities}")),
        );
        setpriv.arg(self.path());
        setpriv
    }
}

/// A path from the repository's root.
pub fn in_repository(path: &str) -> String {
    format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))
}

/// With false, the calling test has been reported as skipped.
pub fn has_programs(programs: &[&str]) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let has_all = programs
        .iter()
        .all(|program| std::env::split_paths(&path).any(|folder| folder.join(program).exists()));
    if !has_all {
        skip(&format!("it needs {}", programs.join(", ")));
    }
    has_all
}

/// Runs a program to its end, with this input, and returns its output. It must succeed.
pub async fn run(mut command: Command, input: &str) -> String {
    use std::io::{Seek, Write};
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input.as_bytes())
        .and_then(|()| file.rewind())
        .unwrap();
    let ran = tokio::task::spawn_blocking(move || (command.stdin(file).output().unwrap(), command));
    let (output, command) = ran.await.unwrap();
    let [text, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}: {text}{errors}");
    text
}

/// The flags that have answers redirected. The workers must be in a cgroup for that, so the calling test is run
/// again in one. It gets `None` if that run has passed, or if it has been reported as skipped.
pub async fn redirect_flags() -> Option<String> {
    if cgroup::Cgroup::enclosing().is_none() {
        let (cgroup, test) = (privileged()?, std::thread::current());
        let again = cgroup.run_again(["--exact", test.name().unwrap()]);
        assert!(run(again.unwrap(), "").await.contains("ok. 1 passed"));
    }
    cgroup::Cgroup::redirect_flags()
}

/// The first word is the program.
pub fn command(words: &str) -> Command {
    let mut words = words.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// With `None`, the calling test has been reported as skipped.
pub fn script(name: &str) -> Option<Command> {
    let Some(python) = std::env::var_os("TEST_PYTHON") else {
        skip("it needs the Python packages that `cargo xtask test` installs");
        return None;
    };
    let mut command = Command::new(python);
    command.arg(in_repository(&format!("tests/python/{name}.py")));
    Some(command)
}

/// A file that lasts as long as its handle.
pub fn file_with(content: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), content).unwrap();
    file
}

/// `body` with more members.
pub fn with(mut body: Value, more: Value) -> Value {
    let members = body.as_object_mut().unwrap();
    members.extend(more.as_object().unwrap().clone());
    body
}
