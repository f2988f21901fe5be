//! AES-GCM inside the token, under each vendor's convention for the IV.

use cryptoki::mechanism::aead::GcmParams;
use cryptoki::mechanism::vendor_defined::VendorDefinedMechanism;
use cryptoki::mechanism::{Mechanism, MechanismType};
use cryptoki::object::{Attribute, AttributeType, ObjectClass, ObjectHandle};
use cryptoki::session::Session;

use super::objects::{self, KeyName};
use crate::hsm::IvSource;
use crate::hsm::error::Fault;
use crate::hsm::protocol::Bytes;
use crate::hsm::record::GcmBody;

const KEY_LEN: u64 = 32;
const IV_LEN: usize = 12;
/// Luna appends 16 bytes unless it is set to 12.
const IV_LENS: [usize; 2] = [IV_LEN, 16];
const TAG_LEN: u8 = 16;
const CKM_CLOUDKMS_AES_GCM: u64 = 0x8001_E101;

pub struct GcmKey {
    pub handle: ObjectHandle,
    iv_source: IvSource,
}

impl GcmKey {
    pub fn generate(session: &Session, name: &KeyName) -> Result<(), Fault> {
        let mut template = name.for_new_key(session)?;
        template.extend(objects::protected(name, true, false));
        template.extend([
            Attribute::Encrypt(true),
            Attribute::Verify(false),
            Attribute::Wrap(false),
        ]);
        template.push(Attribute::ValueLen(KEY_LEN.into()));
        session.generate_key(&Mechanism::AesKeyGen, &template)?;
        Ok(())
    }

    pub fn find(session: &Session, name: &KeyName, iv_source: IvSource) -> Result<Self, Fault> {
        Ok(Self { handle: name.find(session, ObjectClass::SECRET_KEY)?, iv_source })
    }

    pub fn ensure_strong(&self, session: &Session, name: &KeyName) -> Result<(), Fault> {
        match session.get_attributes(self.handle, &[AttributeType::ValueLen])?[..] {
            [Attribute::ValueLen(len)] if *len < KEY_LEN => Err(Fault::Misconfigured(format!(
                "the key {name} has {} bits, and would weaken 256-bit keys; use AES-256",
                *len * 8
            ))),
            _ => Ok(()),
        }
    }

    pub fn seal(&self, session: &Session, plaintext: &[u8], aad: &[u8]) -> Result<GcmBody, Fault> {
        let mut iv = match self.iv_source {
            IvSource::Caller => crate::crypto::random::<IV_LEN>().into(),
            IvSource::Appended => Vec::new(),
            IvSource::WrittenBack | IvSource::Google => vec![0; IV_LEN],
        };
        let mut ciphertext = with_mechanism(self.vendor(), &mut iv, aad, |mechanism| {
            session.encrypt(mechanism, self.handle, plaintext)
        })?;

        let len = plaintext.len() + usize::from(TAG_LEN);
        if self.iv_source == IvSource::Appended {
            iv = ciphertext.split_off(len.min(ciphertext.len()));
        }
        // A token that makes no IV takes our zeros, or nothing, for one, and reports success.
        let problem = if ciphertext.len() != len || !IV_LENS.contains(&iv.len()) {
            "did not put the IV where this mechanism expects it"
        } else if iv.iter().all(|&byte| byte == 0) {
            "left the IV zero"
        } else {
            return Ok(GcmBody { iv, tag_len: TAG_LEN, ciphertext });
        };
        Err(Fault::Misconfigured(format!(
            "the token {problem}; `kesbox hsm check` shows which hsm.mechanism suits it"
        )))
    }

    pub fn open(&self, session: &Session, mut body: GcmBody, aad: &[u8]) -> Result<Bytes, Fault> {
        // Nothing that we could not have written reaches the vendor's parser. A short tag would
        // also make forgery cheap.
        if body.tag_len != TAG_LEN
            || !IV_LENS.contains(&body.iv.len())
            || body.ciphertext.len() <= TAG_LEN.into()
        {
            return Err(Fault::Ambiguous("the record is malformed".into()));
        }
        let decrypt =
            |mechanism: &Mechanism| session.decrypt(mechanism, self.handle, &body.ciphertext);
        with_mechanism(self.vendor(), &mut body.iv, aad, decrypt).map(Bytes::new)
    }

    /// Only Google has no standard mechanism.
    fn vendor(&self) -> Option<u64> {
        (self.iv_source == IvSource::Google).then_some(CKM_CLOUDKMS_AES_GCM)
    }
}

fn with_mechanism(
    vendor: Option<u64>,
    iv: &mut [u8],
    aad: &[u8],
    call: impl FnOnce(&Mechanism) -> cryptoki::error::Result<Vec<u8>>,
) -> Result<Vec<u8>, Fault> {
    let params = GcmParams::new(iv, aad, (8 * u64::from(TAG_LEN)).into())?;
    let Some(number) = vendor else { return Ok(call(&Mechanism::AesGcm(params))?) };
    let number = MechanismType::new_vendor_defined(number)?;
    Ok(call(&Mechanism::VendorDefined(VendorDefinedMechanism::new(number, Some(&params))))?)
}
