//! Writes each image as an archive in OCI's image layout, with no container engine.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{
    archive::{Archive, PLAIN, gzip, last_commit},
    layer::{self, USER},
    release::{Arch, VERSION, out_dir, work_dir},
};
use crate::shell::{command, output};

/// Each image's name and entry point. The second's is that of llm-d's routing sidecar.
pub const IMAGES: [(&str, &str); 2] = [
    ("pdproxy", "pdproxy"),
    ("pdproxy-sidecar", "/app/pd-sidecar"),
];
const PATH: &str = "PATH=/usr/local/bin:/usr/bin:/bin";

/// A file of an image, which others refer to by its digest.
struct Blob {
    kind: &'static str,
    hash: String,
    bytes: Vec<u8>,
}

impl Blob {
    fn read(kind: &'static str, file: &Path) -> Result<Self> {
        let (hash, bytes) = (sha256(file)?, fs::read(file)?);
        Ok(Self { kind, hash, bytes })
    }

    fn json(kind: &'static str, value: &Value) -> Result<Self> {
        let file = work_dir().join("blob.json");
        fs::write(&file, value.to_string())?;
        Self::read(kind, &file)
    }

    fn path(&self) -> String {
        format!("blobs/sha256/{}", self.hash)
    }

    fn descriptor(&self) -> Value {
        json!({
            "mediaType": media_type(self.kind),
            "digest": format!("sha256:{}", self.hash),
            "size": self.bytes.len(),
        })
    }
}

pub fn build_both(arch: Arch, notices: &str) -> Result<()> {
    let file = work_dir().join("layer.tar");
    layer::build(arch, notices)?.save(&file)?;
    let uncompressed_hash = sha256(&file)?;
    let layer = Blob::read("layer.v1.tar+gzip", &gzip(&file)?)?;
    for (name, entry_point) in IMAGES {
        let config = config(arch, name, entry_point, &uncompressed_hash)?;
        layout(arch, name, &config, &layer)?.save(&out_dir().join(arch.image(name)))?;
    }
    Ok(())
}

fn config(arch: Arch, name: &str, entry_point: &str, layer_hash: &str) -> Result<Blob> {
    let config = json!({
        "created": last_commit("%cI")?,
        "architecture": arch.debian,
        "os": "linux",
        "config": {
            "User": format!("{USER}:{USER}"),
            "Env": [PATH],
            "Entrypoint": [entry_point],
            "Labels": {
                "org.opencontainers.image.title": name,
                "org.opencontainers.image.version": VERSION,
                "org.opencontainers.image.revision": last_commit("%H")?,
            },
        },
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{layer_hash}")]},
    });
    Blob::json("config.v1+json", &config)
}

fn layout(arch: Arch, name: &str, config: &Blob, layer: &Blob) -> Result<Archive> {
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": media_type("manifest.v1+json"),
        "config": config.descriptor(),
        "layers": [layer.descriptor()],
    });
    let manifest = Blob::json("manifest.v1+json", &manifest)?;
    let mut entry = manifest.descriptor();
    entry["platform"] = json!({"architecture": arch.debian, "os": "linux"});
    entry["annotations"] = json!({
        "org.opencontainers.image.ref.name": VERSION,
        // containerd imports it by this name, to which a kubelet expands the chart's default.
        "io.containerd.image.name": format!("docker.io/library/{name}:{VERSION}"),
    });
    let index = json!({
        "schemaVersion": 2,
        "mediaType": media_type("index.v1+json"),
        "manifests": [entry],
    });
    // `docker load` reads this instead of the index.
    let for_docker = json!([{
        "Config": config.path(),
        "RepoTags": [format!("{name}:{VERSION}")],
        "Layers": [layer.path()],
    }]);

    let mut archive = Archive::new()?;
    for (path, value) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", index),
        ("manifest.json", for_docker),
    ] {
        archive.file(path, PLAIN, value.to_string().as_bytes())?;
    }
    for blob in [&manifest, config, layer] {
        archive.file(blob.path(), PLAIN, &blob.bytes)?;
    }
    Ok(archive)
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

fn sha256(file: &Path) -> Result<String> {
    let line = output(command("sha256sum").stdin(fs::File::open(file)?))?;
    let (hash, _) = line.split_once(' ').context("sha256sum printed no hash")?;
    Ok(hash.to_owned())
}
