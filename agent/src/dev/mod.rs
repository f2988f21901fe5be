//! `kesbox server --dev`: a folder with real tokens, a store and a signed bundle, for trials.

mod setup;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::files;

const CONFIG: &str = "kesbox.yaml";
const ROOT_KEY: &str = "root.api-key";
const MINIO_KEY: &str = "minio.api-key";
const CERTIFICATE: &str = "server.crt";
const SOFTHSM_CONFIG: &str = "softhsm2.conf";
/// Written last, so a folder without it was never finished.
const FINISHED: &str = "README";

pub struct DevFolder {
    path: PathBuf,
    root_key: String,
    minio_key: String,
}

impl DevFolder {
    /// Opens the folder, and sets it up first if it is absent or empty.
    pub fn open(path: Option<PathBuf>) -> Result<Self> {
        let path = std::path::absolute(path.map_or_else(default_path, Ok)?)?;
        ensure!(
            !path.to_string_lossy().contains(['#', '=', '\n']),
            "SoftHSM2 cannot use {path:?}; name a folder without # or = with --dev-dir"
        );
        files::create_private_folder(&path)?;
        if path.read_dir()?.next().is_none() {
            eprintln!("Setting up tokens, keys and a first bundle in {}", path.display());
            // Nothing has been served from it yet, so a failed attempt holds nothing of value.
            setup::create(&path).inspect_err(|_| drop(std::fs::remove_dir_all(&path)))?;
        }
        ensure!(
            path.join(FINISHED).exists() && path.join(CONFIG).exists(),
            "{} is not a finished development folder; remove it, or name another with --dev-dir",
            path.display()
        );
        let key = |name| files::read_text(&path.join(name), 1024).map(|key| key.trim().to_owned());
        Ok(Self { root_key: key(ROOT_KEY)?, minio_key: key(MINIO_KEY)?, path })
    }

    pub fn config(&self) -> PathBuf {
        self.path.join(CONFIG)
    }

    /// What to paste into a shell for the command line, and for MinIO.
    pub fn instructions(&self, address: SocketAddr) -> String {
        let Self { path, root_key, minio_key } = self;
        let certificate = shell_word(&path.join(CERTIFICATE));
        let program = std::env::current_exe().map_or("kesbox".into(), |path| shell_word(&path));
        format!(
            "\n# For the command line, as root:\n\
             export MINIO_KES_SERVER=https://{address}\n\
             export MINIO_KES_API_KEY={root_key}\n\
             export KESBOX_CA={certificate}\n\
             {program} key create my-key\n\
             {program} key dek my-key\n\
             \n# For MinIO:\n\
             export MINIO_KMS_KES_ENDPOINT=https://{address}\n\
             export MINIO_KMS_KES_API_KEY={minio_key}\n\
             export MINIO_KMS_KES_CAPATH={certificate}\n\
             export MINIO_KMS_KES_KEY_NAME=minio-default\n\
             \n# To change the policies, see {}\n",
            shell_word(&path.join(FINISHED)),
        )
    }
}

fn default_path() -> Result<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty());
    let state =
        state.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(state.context("there is no home folder; name a folder with --dev-dir")?.join("kesbox/dev"))
}

fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c)) {
        text.into_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
