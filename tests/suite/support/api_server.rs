//! A real kube-apiserver and etcd on loopback, with the chart installed.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::support::*;

const CHARTS_CONFIG: &str = "/etc/pdproxy/config/pdproxy.toml";

pub struct ApiServer {
    server: Option<Process>,
    _etcd: Process,
    etcd_port: u16,
    pub port: u16,
    folder: TempDir,
}

/// Writes a kubeconfig. With no authority, the server need not exist.
pub fn kubeconfig(folder: &Path, port: u16, token: &str, authority: Option<PathBuf>) -> PathBuf {
    let path = folder.join(format!("kubeconfig-{:x}", fastrand::u64(..)));
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": format!("https://127.0.0.1:{port}"), "certificate-authority": authority}}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "serving"}}],
    });
    fs::write(&path, config.to_string()).unwrap();
    path
}

pub async fn render_chart(settings: &str) -> String {
    run(
        command(&format!(
            "helm template pdproxy {} --namespace serving {settings}",
            in_repository("deploy/chart")
        )),
        "",
    )
    .await
}

impl ApiServer {
    /// With `None`, the calling test has been reported as skipped.
    pub async fn with_chart(settings: &str) -> Option<Self> {
        let this = Self::without_chart().await?;
        this.kubectl("apply --filename -", &render_chart(settings).await)
            .await;
        Some(this)
    }

    /// The same, with the namespace `serving` left empty.
    pub async fn without_chart() -> Option<Self> {
        has_programs(&["kube-apiserver", "etcd", "kubectl", "helm"]).then_some(())?;
        let (folder, port) = (tempfile::tempdir().unwrap(), free_ports(3));
        let (home, etcd_port, peers) = (
            folder.path().display(),
            port + 1,
            format!("http://127.0.0.1:{}", port + 2),
        );
        fs::write(
            folder.path().join("tokens"),
            "admin,admin,1,system:masters\n",
        )
        .unwrap();
        let audit = json!({
            "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
            "rules": [{"level": "Metadata", "verbs": ["list"], "userGroups": ["system:serviceaccounts"]}],
        });
        fs::write(folder.path().join("audit-policy"), audit.to_string()).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        fs::write(folder.path().join("key"), key.serialize_pem()).unwrap();
        fs::write(folder.path().join("public"), key.public_key_pem()).unwrap();
        let etcd = Process::start(command(&format!(
            "etcd --data-dir {home}/etcd --listen-peer-urls {peers} --initial-advertise-peer-urls {peers} \
             --initial-cluster default={peers} --listen-client-urls http://127.0.0.1:{etcd_port} \
             --advertise-client-urls http://127.0.0.1:{etcd_port}"
        )));
        let mut this = Self {
            server: None,
            _etcd: etcd,
            etcd_port,
            port,
            folder,
        };
        this.start().await;
        this.kubectl("create namespace serving", "").await;
        Some(this)
    }

    pub fn kill(&mut self) {
        self.server = None;
    }

    pub async fn start(&mut self) {
        let (
            home,
            Self {
                port, etcd_port, ..
            },
        ) = (self.folder.path().display(), &self);
        self.server = Some(Process::start(command(&format!(
            "kube-apiserver --etcd-servers http://127.0.0.1:{etcd_port} --cert-dir {home} --secure-port {port} \
             --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
             --token-auth-file {home}/tokens --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/24 \
             --service-account-issuer test --service-account-signing-key-file {home}/key \
             --service-account-key-file {home}/public --disable-admission-plugins ServiceAccount \
             --audit-policy-file {home}/audit-policy --audit-log-path {home}/audit-log"
        ))));
        self.server.as_ref().unwrap().logs("Serving securely").await;
        eventually("the API server is ready", async || {
            let mut ask = self.admin("get --raw /readyz");
            tokio::task::spawn_blocking(move || ask.output().unwrap().status.success())
                .await
                .unwrap()
        })
        .await;
    }

    /// The path and query of each listing that a proxy has asked for.
    pub fn listings(&self) -> Vec<String> {
        let log = fs::read_to_string(self.folder.path().join("audit-log")).unwrap_or_default();
        let events = log.lines().flat_map(serde_json::from_str::<Value>);
        events
            .map(|event| event["requestURI"].as_str().unwrap().to_owned())
            .collect()
    }

    pub fn config_for(&self, token: &str, port: u16) -> PathBuf {
        kubeconfig(
            self.folder.path(),
            port,
            token,
            Some(self.folder.path().join("apiserver.crt")),
        )
    }

    fn admin(&self, arguments: &str) -> Command {
        let mut kubectl = command(&format!(
            "kubectl --cache-dir {}/cache {arguments}",
            self.folder.path().display()
        ));
        kubectl.env("KUBECONFIG", self.config_for("admin", self.port));
        kubectl
    }

    pub async fn kubectl(&self, arguments: &str, input: &str) -> String {
        run(self.admin(arguments), input).await
    }

    pub async fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} --output json"), "").await).unwrap()
    }

    /// The binary as the chart's service account, reaching the API server at `port`.
    pub async fn as_the_chart(&self, port: u16) -> Command {
        let token = self.kubectl("create token pdproxy", "").await;
        let mut command = Command::new(BINARY);
        command.env("KUBECONFIG", self.config_for(token.trim(), port));
        command
    }

    /// Runs the DaemonSet's container as a kubelet would, but on free ports and with no eBPF.
    pub async fn daemon(&self, node: &str, ports: Ports) -> Proxy {
        self.daemon_through(self.port, node, ports).await
    }

    /// The same, reaching the API server at `api_port`.
    pub async fn daemon_through(&self, api_port: u16, node: &str, ports: Ports) -> Proxy {
        let mut command = self.as_the_chart(api_port).await;
        let container =
            self.get("daemonset pdproxy").await["spec"]["template"]["spec"]["containers"][0].take();
        let mounted = self.folder.path().join(format!("{:x}", fastrand::u64(..)));
        let config = self.get("configmap pdproxy").await["data"]["pdproxy.toml"].take();
        fs::write(&mounted, config.as_str().unwrap()).unwrap();
        for argument in container["args"].as_array().unwrap() {
            command.arg(
                argument
                    .as_str()
                    .unwrap()
                    .replace(CHARTS_CONFIG, mounted.to_str().unwrap())
                    .replace("$(HOST_IP)", "127.0.0.1")
                    .replace("$(NODE_NAME)", node),
            );
        }
        let variables = container["env"].as_array().unwrap().iter();
        command.envs(
            variables
                .filter_map(|variable| variable["name"].as_str().zip(variable["value"].as_str())),
        );
        // These name the chart's own ports, which parallel tests would share.
        command
            .env_remove("PDPROXY_ALSO_LISTEN")
            .env_remove("PDPROXY_PROMETHEUS_ALSO_LISTEN");
        if command
            .get_envs()
            .any(|(name, _)| name == "PDPROXY_PEER_ADDRESS")
        {
            let key = self
                .folder
                .path()
                .join(format!("peer-key-{:x}", fastrand::u64(..)));
            fs::write(&key, "made-by-the-chart").unwrap();
            command
                .env("PDPROXY_PEER_ADDRESS", "127.0.0.1:0")
                .env("PDPROXY_PEER_KEY_FILE", key);
        }
        // Only the addresses are wanted, and only MoRI-IO has one for discovery.
        let skipped = if container["args"][1] == "--kv-connector=moriio" {
            3
        } else {
            5
        };
        command.args(&ports.flags()[skipped..]).args([
            "--ebpf=off",
            "--shards=1",
            &format!("--health-check-endpoint=/health?{node}"),
        ]);
        Proxy {
            process: Process::start(command),
            ports,
        }
        .started()
        .await
    }
}
