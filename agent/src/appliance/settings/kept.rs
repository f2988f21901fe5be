//! The secrets that stay when new settings leave them out.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{CONFIG, File, is_secret};
use crate::config::scalar::parse_yaml;

type Files = BTreeMap<String, File>;

/// All but those of a further HSM that `next` takes out of the configuration.
pub(super) fn secrets(current: &Files, next: &Files) -> Files {
    let removed = &worker_folders(current) - &worker_folders(next);
    let is_kept = |path: &String| {
        is_secret(path)
            && !next.contains_key(path)
            && !removed.iter().any(|folder| path.starts_with(folder))
    };
    let kept = current.iter().filter(|(path, _)| is_kept(path));
    kept.map(|(path, file)| (path.clone(), file.clone())).collect()
}

fn worker_folders(files: &Files) -> BTreeSet<String> {
    let text = files.get(CONFIG).and_then(|file| str::from_utf8(&file.0).ok());
    let config: Value = text.and_then(|text| parse_yaml(text).ok()).unwrap_or_default();
    let hsm = &config["hsm"];
    let sections = hsm["standby"].as_array().into_iter().flatten().chain([hsm, &hsm["next"]]);
    let names = sections.filter_map(|section| {
        section["socket"].as_str()?.strip_prefix("/run/kesbox-hsm-")?.strip_suffix(".sock")
    });
    // That folder is the first worker's own.
    names.filter(|name| *name != "secrets").map(|name| format!("hsm/{name}/")).collect()
}
