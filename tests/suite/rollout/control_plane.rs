//! The real API server, controller manager and scheduler, and the clients that talk to them.

use std::{collections::BTreeMap, path::PathBuf};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::config::{KubeConfigOptions, Kubeconfig};
use tempfile::TempDir;

use crate::support::{api_server::ApiServer, *};

pub const PODS: &str = "/api/v1/namespaces/serving/pods";

pub struct ControlPlane {
    _controllers: [Process; 2],
    pub server: ApiServer,
    admin_config: PathBuf,
    /// The stand-ins poll too often to start kubectl for each call.
    client: kube::Client,
    helm_home: TempDir,
}

impl ControlPlane {
    /// With `None`, the calling test has been reported as skipped.
    pub async fn start() -> Option<Self> {
        has_programs(&["kube-controller-manager", "kube-scheduler"]).then_some(())?;
        let server = ApiServer::without_chart().await?;
        let admin_config = server.config_for("admin", server.port);
        let controllers = [
            "kube-controller-manager --controllers daemonset,endpointslice,garbagecollector",
            "kube-scheduler",
        ]
        .map(|program| {
            Process::start(command(&format!(
                "{program} --kubeconfig {} --leader-elect=false --secure-port 0",
                admin_config.display()
            )))
        });
        let file = Kubeconfig::read_from(&admin_config).unwrap();
        let config =
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
        Some(Self {
            _controllers: controllers,
            server,
            admin_config,
            client: config.unwrap().try_into().unwrap(),
            helm_home: tempfile::tempdir().unwrap(),
        })
    }

    /// `line` is the method and the target. The call must succeed.
    pub async fn call(&self, line: &str, body: Value) -> Value {
        let (method, target) = line.split_once(' ').unwrap();
        let kind = match method {
            "PATCH" => "application/strategic-merge-patch+json",
            _ => "application/json",
        };
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let request = hyper::Request::builder()
            .method(method)
            .uri(target)
            .header("content-type", kind);
        let answer = self
            .client
            .request(request.body(body.into_bytes()).unwrap())
            .await;
        answer.unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    pub async fn get(&self, target: &str) -> Value {
        self.call(&format!("GET {target}"), Value::Null).await
    }

    pub async fn list(&self, target: &str) -> Vec<Value> {
        serde_json::from_value(self.get(target).await["items"].take()).unwrap()
    }

    pub async fn secret(&self, name: &str) -> BTreeMap<String, String> {
        let secret = self
            .get(&format!("/api/v1/namespaces/serving/secrets/{name}"))
            .await;
        let entries = serde_json::from_value::<Secret>(secret)
            .unwrap()
            .data
            .unwrap();
        let as_text = |(name, value): (_, ByteString)| (name, String::from_utf8(value.0).unwrap());
        entries.into_iter().map(as_text).collect()
    }

    pub async fn config_map(&self, name: &str) -> BTreeMap<String, String> {
        let path = format!("/api/v1/namespaces/serving/configmaps/{name}");
        serde_json::from_value(self.get(&path).await["data"].take()).unwrap()
    }

    /// Returns what Helm prints.
    pub async fn helm(&self, arguments: &str) -> String {
        let mut helm = command(&format!("helm --namespace serving {arguments}"));
        helm.env("KUBECONFIG", &self.admin_config)
            .env("HOME", self.helm_home.path());
        run(helm, "").await
    }
}
