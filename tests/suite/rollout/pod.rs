//! Takes one pod through its life as a kubelet does: its command, probes, restarts, `preStop` hook and
//! SIGTERM. The pod's one container is a plain process on its node's network.

use std::{cell::RefCell, fs, os::unix::fs::symlink, time::Duration};

use tempfile::TempDir;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    control_plane::{ControlPlane, PODS},
    network::Node,
};
use crate::support::{cgroup::Cgroup, *};

/// A kubelet waits 10 s or more.
const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// What the pods of all nodes share.
pub struct Runtime {
    cgroup: Cgroup,
    /// The image's programs.
    image: TempDir,
    /// The log of each container that ended although its pod was not deleted.
    pub crashes: RefCell<Vec<String>>,
}

impl Runtime {
    pub fn new(cgroup: Cgroup) -> Self {
        let image = tempfile::tempdir().unwrap();
        for name in ["pdproxy", "pdproxy-ebpf"] {
            symlink(BINARY, image.path().join(name)).unwrap();
        }
        Self {
            cgroup,
            image,
            crashes: RefCell::default(),
        }
    }
}

pub struct Pod<'a> {
    api: &'a ControlPlane,
    runtime: &'a Runtime,
    node: &'a Node,
    path: String,
    container: Value,
    variables: Vec<(String, String)>,
    /// Stands for the container's root, as far as volumes are mounted there.
    root: TempDir,
}

fn text(value: &Value) -> String {
    value.as_str().expect("a string").to_owned()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn seconds(value: &Value) -> Duration {
    Duration::from_secs(value.as_u64().expect("a number"))
}

async fn until_exit(process: &mut Process) {
    while process.is_running() {
        sleep(Duration::from_millis(50)).await;
    }
}

impl<'a> Pod<'a> {
    /// Returns once `deleted` has been cancelled and the pod is gone.
    pub async fn run(
        api: &'a ControlPlane,
        runtime: &'a Runtime,
        node: &'a Node,
        manifest: Value,
        deleted: CancellationToken,
    ) {
        let pod = Self::prepare(api, runtime, node, &manifest).await;
        let container = &pod.container;
        while !deleted.is_cancelled() {
            pod.set_ready(false).await;
            let mut process =
                pod.start(items(&container["command"]).chain(items(&container["args"])));
            let life = async {
                if deleted
                    .run_until_cancelled(until_exit(&mut process))
                    .await
                    .is_none()
                {
                    pod.stop(&mut process).await;
                    return;
                }
                process.exit().await;
                runtime.crashes.borrow_mut().push(process.log());
            };
            tokio::select! {
                () = life => {}
                () = pod.follow_readiness() => {}
                () = pod.follow_liveness() => {}
            }
            pod.set_ready(false).await;
            deleted.run_until_cancelled(sleep(RESTART_PAUSE)).await;
        }
        api.call(
            &format!("DELETE {}?gracePeriodSeconds=0", pod.path),
            Value::Null,
        )
        .await;
    }

    async fn prepare(
        api: &'a ControlPlane,
        runtime: &'a Runtime,
        node: &'a Node,
        manifest: &Value,
    ) -> Self {
        let (metadata, spec) = (&manifest["metadata"], &manifest["spec"]);
        assert_eq!(spec["hostNetwork"], true, "there is no pod network");
        let account = text(&spec["serviceAccountName"]);
        let request = format!("POST /api/v1/namespaces/serving/serviceaccounts/{account}/token");
        let token = api.call(&request, json!({"spec": {}})).await;
        let config = api
            .server
            .config_for(&text(&token["status"]["token"]), api.server.port);
        let mut pod = Self {
            api,
            runtime,
            node,
            path: format!("{PODS}/{}", text(&metadata["name"])),
            container: spec["containers"][0].clone(),
            root: tempfile::tempdir().unwrap(),
            variables: vec![
                (
                    "PATH".into(),
                    format!("{}:/usr/bin:/bin", runtime.image.path().display()),
                ),
                ("KUBECONFIG".into(), config.display().to_string()),
            ],
        };
        for source in items(&spec["containers"][0]["envFrom"]) {
            pod.variables
                .extend(api.secret(&text(&source["secretRef"]["name"])).await);
        }
        for (mount, volume) in items(&pod.container["volumeMounts"]).zip(items(&spec["volumes"])) {
            let files = match volume["configMap"]["name"].as_str() {
                Some(name) => api.config_map(name).await,
                None => api.secret(&text(&volume["secret"]["secretName"])).await,
            };
            let folder = pod.root.path().join(&text(&mount["mountPath"])[1..]);
            fs::create_dir_all(&folder).unwrap();
            for (file, content) in files {
                fs::write(folder.join(file), content).unwrap();
            }
        }
        for variable in items(&spec["containers"][0]["env"]) {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                None => pod.expand(&variable["value"]),
                Some("status.hostIP") => node.address.to_string(),
                Some(field) => text(
                    field
                        .split('.')
                        .fold(manifest, |object, name| &object[name]),
                ),
            };
            pod.variables.push((text(&variable["name"]), value));
        }
        pod
    }

    /// Replaces each `$(NAME)` with the variable's value, and moves paths into the container's root.
    fn expand(&self, word: &Value) -> String {
        let word = text(word).replace("/etc/", &format!("{}/etc/", self.root.path().display()));
        self.variables.iter().fold(word, |word, (name, value)| {
            word.replace(&format!("$({name})"), value)
        })
    }

    fn start<'v>(&self, words: impl Iterator<Item = &'v Value>) -> Process {
        let mut words = words.map(|word| self.expand(word));
        let mut command = self.runtime.cgroup.command(words.next().unwrap());
        command
            .args(words)
            .env_clear()
            .envs(self.variables.iter().cloned());
        self.node.host.inside(|| Process::start(command))
    }

    /// Runs the command of a probe or a hook, and returns whether it succeeded.
    async fn exec(&self, handler: &Value) -> bool {
        self.start(items(&handler["exec"]["command"]))
            .exit()
            .await
            .success()
    }

    /// The test's patience is shorter than the chart's grace period, so SIGKILL is never due.
    async fn stop(&self, process: &mut Process) {
        if let Some(hook) = self.container.pointer("/lifecycle/preStop") {
            assert!(self.exec(hook).await, "the preStop hook failed");
        }
        if process.is_running() {
            process.signal(Signal::TERM);
        }
        process.exit().await;
        assert!(!process.log().contains("panicked"));
    }

    /// Runs a probe at its period, until it has passed once or has failed too often in a row.
    async fn verdict(&self, probe: &Value) -> bool {
        for _ in 0..probe["failureThreshold"].as_u64().unwrap() {
            sleep(seconds(&probe["periodSeconds"])).await;
            if timeout(seconds(&probe["timeoutSeconds"]), self.exec(probe)).await == Ok(true) {
                return true;
            }
        }
        false
    }

    async fn follow_readiness(&self) {
        let mut was_ready = false;
        loop {
            let is_ready = self.verdict(&self.container["readinessProbe"]).await;
            if std::mem::replace(&mut was_ready, is_ready) != is_ready {
                self.set_ready(is_ready).await;
            }
        }
    }

    async fn follow_liveness(&self) {
        while self.verdict(&self.container["livenessProbe"]).await {}
        panic!("a kubelet would now kill {}", self.path);
    }

    async fn set_ready(&self, is_ready: bool) {
        let (address, ready) = (self.node.address, if is_ready { "True" } else { "False" });
        let status = json!({"status": {
            "phase": "Running", "hostIP": address, "podIP": address, "podIPs": [{"ip": address}],
            "conditions": [{"type": "Ready", "status": ready}],
        }});
        self.api
            .call(&format!("PATCH {}/status", self.path), status)
            .await;
    }
}
