//! Finding and loading a vendor's library.

use std::path::{Path, PathBuf};

use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::error::{Error, RvError};
use nix::unistd::{Uid, User};

use crate::hsm::error::Fault;

pub fn load(module: &Path) -> Result<Pkcs11, Fault> {
    let path = locate(module)?;
    let library = Pkcs11::new(&path).map_err(|error| {
        let why = match error {
            Error::LibraryLoading(error) => error.to_string(),
            _ => "it is a library of another kind".into(),
        };
        Fault::Misconfigured(format!("cannot load the PKCS#11 module {}: {why}", path.display()))
    })?;
    // Never unloaded: modules leave threads behind that would run on in unmapped code.
    std::mem::forget(library.clone());
    match library.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK)) {
        Ok(()) | Err(Error::Pkcs11(RvError::CryptokiAlreadyInitialized, _)) => Ok(library),
        Err(Error::Pkcs11(RvError::GeneralError, _)) => Err(Fault::Ambiguous(format!(
            "the module failed to start and does not say why (CKR_GENERAL_ERROR); {}",
            access_advice()
        ))),
        Err(error) => Err(error.into()),
    }
}

/// Modules give no sign when they may not open their own files.
pub(super) fn access_advice() -> String {
    let uid = Uid::effective();
    let name = User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name);
    format!(
        "it runs as the user {name}, who needs permission to read its configuration and to use \
         the token's files or device"
    )
}

/// A bare name is looked for only in folders that root owns, never in the working directory.
fn locate(module: &Path) -> Result<PathBuf, Fault> {
    if module.file_name() != Some(module.as_os_str()) {
        return Ok(module.to_owned());
    }
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let roots = [multiarch.as_str(), "/usr/lib64", "/usr/lib", "/usr/local/lib"];
    (roots.iter())
        .flat_map(|root| {
            ["pkcs11", "softhsm", ""].map(|sub| Path::new(root).join(sub).join(module))
        })
        .find(|path| path.is_file())
        .ok_or_else(|| {
            Fault::Misconfigured(format!(
                "the PKCS#11 module {} is not in {}, or their pkcs11 and softhsm folders; install \
                 it or give its full path",
                module.display(),
                roots.join(", ")
            ))
        })
}
