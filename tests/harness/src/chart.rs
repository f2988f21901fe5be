//! The Helm chart, with the values that docs/helm.md gives.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::{Outcome, Run, manual_block, repository, tool};

/// `helm WORDS CHART`, with `changes` laid over the manual's values.
pub fn helm(words: &[&str], changes: &Value) -> Outcome {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("manual.yaml"), manual_block("helm.md", "workers:")).unwrap();
    fs::write(folder.path().join("changes.json"), changes.to_string()).unwrap();
    (tool("helm").current_dir(&folder).env("HOME", folder.path()).args(words))
        .arg(repository().join("packaging/helm/kesbox"))
        .args(["--values=manual.yaml", "--values=changes.json"])
        .run()
}

/// The objects of a release named `kesbox`.
pub fn render(changes: &Value) -> Vec<Value> {
    serde_saphyr::from_multiple(&helm(&["template", "kesbox"], changes).success()).unwrap()
}

/// The first object of a kind.
pub fn object<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects.iter().find(|object| object["kind"] == kind).expect(kind)
}
