//! SoftHSM2's function list, with some entries replaced.
//!
//! Every function here relies on one thing for safety: that its caller passes the pointers that
//! PKCS#11 demands for the function it stands for. It hands SoftHSM2 those, or its own live locals.

#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]

use std::cell::RefCell;
use std::ptr::null_mut;
use std::slice;
use std::sync::{LazyLock, Mutex, OnceLock};

use cryptoki_sys::*;

use crate::control::{enter, faults};
use crate::{Call, Gcm, SOFTHSM};

const CKM_CLOUDKMS_AES_GCM: CK_MECHANISM_TYPE = 0x8001_E101;

static REAL: LazyLock<CK_FUNCTION_LIST> = LazyLock::new(|| {
    // SAFETY: SoftHSM2 is a PKCS#11 module, and it is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(Pkcs11::new(SOFTHSM).unwrap()));
        let mut list = null_mut();
        assert_eq!(library.C_GetFunctionList(&mut list), CKR_OK);
        *list
    }
});

static OURS: LazyLock<CK_FUNCTION_LIST> = LazyLock::new(|| CK_FUNCTION_LIST {
    C_Initialize: Some(initialize),
    C_GetTokenInfo: Some(get_token_info),
    C_GetSessionInfo: Some(get_session_info),
    C_Login: Some(login),
    C_FindObjects: Some(find_objects),
    C_FindObjectsInit: Some(find_objects_init),
    C_SetAttributeValue: Some(set_attribute_value),
    C_GenerateKeyPair: Some(generate_key_pair),
    C_EncryptInit: Some(encrypt_init),
    C_Encrypt: Some(encrypt),
    C_DecryptInit: Some(decrypt_init),
    C_Decrypt: Some(decrypt),
    C_Sign: Some(sign),
    ..*REAL
});

/// The sessions that have had a login of their own.
static LOGGED_IN: Mutex<Vec<CK_SESSION_HANDLE>> = Mutex::new(Vec::new());
/// `Faults::lists_no_keys` as it was when this process initialised the library.
static LISTS_NO_KEYS: OnceLock<bool> = OnceLock::new();

thread_local! {
    /// The IV that the "token" made for this thread's encryption, and the caller's IV buffer.
    static MADE_IV: RefCell<Option<(Gcm, Vec<u8>, *mut u8)>> = const { RefCell::new(None) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn C_GetFunctionList(list: *mut *const CK_FUNCTION_LIST) -> CK_RV {
    *list = &*OURS;
    CKR_OK
}

unsafe extern "C" fn initialize(arguments: CK_VOID_PTR) -> CK_RV {
    LISTS_NO_KEYS.get_or_init(|| faults().lists_no_keys);
    enter(Call::Initialize).map_or_else(|code| code, |_| REAL.C_Initialize.unwrap()(arguments))
}

unsafe extern "C" fn get_token_info(slot: CK_SLOT_ID, info: CK_TOKEN_INFO_PTR) -> CK_RV {
    let code = REAL.C_GetTokenInfo.unwrap()(slot, info);
    (*info).flags |= faults().token_flags;
    if faults().odd_clock {
        (*info).flags |= CKF_CLOCK_ON_TOKEN;
        (*info).utcTime = *b"13:35:39        ";
    }
    code
}

unsafe extern "C" fn login(
    session: CK_SESSION_HANDLE,
    user: CK_USER_TYPE,
    pin: *mut u8,
    len: CK_ULONG,
) -> CK_RV {
    let log_in = |_| REAL.C_Login.unwrap()(session, user, pin, len);
    match enter(Call::Login).map_or_else(|code| code, log_in) {
        CKR_OK | CKR_USER_ALREADY_LOGGED_IN if faults().login_per_session => {
            LOGGED_IN.lock().unwrap().push(session);
            CKR_OK
        }
        CKR_PIN_INCORRECT if faults().login_per_session => CKR_USER_TYPE_INVALID,
        code => code,
    }
}

fn lacks_login(session: CK_SESSION_HANDLE) -> bool {
    faults().login_per_session && !LOGGED_IN.lock().unwrap().contains(&session)
}

unsafe extern "C" fn get_session_info(
    session: CK_SESSION_HANDLE,
    info: CK_SESSION_INFO_PTR,
) -> CK_RV {
    let code = REAL.C_GetSessionInfo.unwrap()(session, info);
    if lacks_login(session) {
        (*info).state = CKS_RW_PUBLIC_SESSION;
    }
    code
}

unsafe extern "C" fn set_attribute_value(
    session: CK_SESSION_HANDLE,
    object: CK_OBJECT_HANDLE,
    template: CK_ATTRIBUTE_PTR,
    count: CK_ULONG,
) -> CK_RV {
    match faults().fixed_attributes {
        true => CKR_ATTRIBUTE_READ_ONLY,
        false => REAL.C_SetAttributeValue.unwrap()(session, object, template, count),
    }
}

unsafe extern "C" fn find_objects(
    session: CK_SESSION_HANDLE,
    objects: CK_OBJECT_HANDLE_PTR,
    most: CK_ULONG,
    count: *mut CK_ULONG,
) -> CK_RV {
    let code = REAL.C_FindObjects.unwrap()(session, objects, most, count);
    if LISTS_NO_KEYS.get() == Some(&true) {
        *count = 0;
    }
    if lacks_login(session) { CKR_USER_NOT_LOGGED_IN } else { code }
}

unsafe extern "C" fn find_objects_init(
    session: CK_SESSION_HANDLE,
    template: CK_ATTRIBUTE_PTR,
    len: CK_ULONG,
) -> CK_RV {
    let find = |_| REAL.C_FindObjectsInit.unwrap()(session, template, len);
    enter(Call::Find).map_or_else(|code| code, find)
}

unsafe extern "C" fn generate_key_pair(
    session: CK_SESSION_HANDLE,
    mechanism: CK_MECHANISM_PTR,
    public: CK_ATTRIBUTE_PTR,
    public_len: CK_ULONG,
    private: CK_ATTRIBUTE_PTR,
    private_len: CK_ULONG,
    public_key: *mut CK_OBJECT_HANDLE,
    private_key: *mut CK_OBJECT_HANDLE,
) -> CK_RV {
    let template = slice::from_raw_parts(public, public_len as usize);
    let bits = template.iter().find(|attribute| attribute.type_ == CKA_MODULUS_BITS);
    if faults().small_rsa && bits.is_some_and(|bits| *bits.pValue.cast::<CK_ULONG>() > 2048) {
        return CKR_KEY_SIZE_RANGE;
    }
    let real = REAL.C_GenerateKeyPair.unwrap();
    real(session, mechanism, public, public_len, private, private_len, public_key, private_key)
}

unsafe extern "C" fn encrypt_init(
    session: CK_SESSION_HANDLE,
    mechanism: CK_MECHANISM_PTR,
    key: CK_OBJECT_HANDLE,
) -> CK_RV {
    let (faults, key) = (faults(), meant_key(session, key));
    MADE_IV.set(None);
    let (wanted_len, made_len) = match (faults.gcm, (*mechanism).mechanism) {
        (Gcm::SoftHsm, _) => return REAL.C_EncryptInit.unwrap()(session, mechanism, key),
        (Gcm::Appended, CKM_AES_GCM) => (0, 16),
        (Gcm::WrittenBack, CKM_AES_GCM) | (Gcm::Google, CKM_CLOUDKMS_AES_GCM) => (12, 12),
        _ => return CKR_MECHANISM_INVALID,
    };
    let given = *(*mechanism).pParameter.cast::<CK_GCM_PARAMS>();
    let given_iv = slice::from_raw_parts_mut(given.pIv, given.ulIvLen as usize);
    if given_iv.len() != wanted_len || given_iv.iter().any(|&byte| byte != 0) {
        return CKR_MECHANISM_PARAM_INVALID;
    }
    let mut iv = vec![0x42; made_len];
    if !faults.repeat_iv {
        rand::fill(&mut iv[..]);
    }
    if faults.gcm == Gcm::WrittenBack {
        given_iv.copy_from_slice(&iv);
    }
    let mut params = CK_GCM_PARAMS { pIv: iv.as_mut_ptr(), ulIvLen: made_len as _, ..given };
    let mut standard =
        CK_MECHANISM { mechanism: CKM_AES_GCM, pParameter: (&raw mut params).cast(), ..*mechanism };
    let code = REAL.C_EncryptInit.unwrap()(session, &mut standard, key);
    MADE_IV.set(Some((faults.gcm, iv, given.pIv)));
    code
}

unsafe extern "C" fn encrypt(
    session: CK_SESSION_HANDLE,
    input: *mut u8,
    input_len: CK_ULONG,
    output: *mut u8,
    output_len: *mut CK_ULONG,
) -> CK_RV {
    let real = || REAL.C_Encrypt.unwrap()(session, input, input_len, output, output_len);
    let code = produce(Call::Encrypt, output, output_len, real);
    MADE_IV.with_borrow(|made| match made {
        _ if code != CKR_OK => {}
        Some((Gcm::Google, iv, buffer)) if !output.is_null() => {
            buffer.copy_from(iv.as_ptr(), iv.len());
        }
        Some((Gcm::Appended, iv, _)) => {
            // The caller sized its buffer by the length query, which also came through here.
            let len = *output_len as usize;
            *output_len += iv.len() as CK_ULONG;
            if !output.is_null() {
                let whole = slice::from_raw_parts_mut(output, len + iv.len());
                whole[len..].copy_from_slice(iv);
            }
        }
        _ => {}
    });
    code
}

unsafe extern "C" fn decrypt_init(
    session: CK_SESSION_HANDLE,
    mechanism: CK_MECHANISM_PTR,
    key: CK_OBJECT_HANDLE,
) -> CK_RV {
    let mut mechanism = *mechanism;
    match (faults().gcm, mechanism.mechanism) {
        (Gcm::Google | Gcm::Absent, CKM_AES_GCM) => return CKR_MECHANISM_INVALID,
        (Gcm::Google, CKM_CLOUDKMS_AES_GCM) => mechanism.mechanism = CKM_AES_GCM,
        _ => {}
    }
    REAL.C_DecryptInit.unwrap()(session, &mut mechanism, meant_key(session, key))
}

unsafe extern "C" fn decrypt(
    session: CK_SESSION_HANDLE,
    input: *mut u8,
    input_len: CK_ULONG,
    output: *mut u8,
    output_len: *mut CK_ULONG,
) -> CK_RV {
    let real = || REAL.C_Decrypt.unwrap()(session, input, input_len, output, output_len);
    match produce(Call::Decrypt, output, output_len, real) {
        code if code != CKR_OK && faults().gcm == Gcm::Google => CKR_DEVICE_ERROR,
        code => code,
    }
}

unsafe extern "C" fn sign(
    session: CK_SESSION_HANDLE,
    input: *mut u8,
    input_len: CK_ULONG,
    output: *mut u8,
    output_len: *mut CK_ULONG,
) -> CK_RV {
    let real = || REAL.C_Sign.unwrap()(session, input, input_len, output, output_len);
    produce(Call::Sign, output, output_len, real)
}

/// Runs a call that fills `output`, or that only gives its length when `output` is null.
unsafe fn produce(
    call: Call,
    output: *mut u8,
    output_len: *mut CK_ULONG,
    real: impl FnOnce() -> CK_RV,
) -> CK_RV {
    match if output.is_null() { Ok(false) } else { enter(call) } {
        Err(code) => code,
        Ok(garble) => {
            let code = real();
            if garble && code == CKR_OK {
                rand::fill(slice::from_raw_parts_mut(output, *output_len as usize));
            }
            code
        }
    }
}

/// The key that a handle stands for at the moment.
unsafe fn meant_key(session: CK_SESSION_HANDLE, mut key: CK_OBJECT_HANDLE) -> CK_OBJECT_HANDLE {
    if let Some(mut label) = faults().impostor {
        let (value, len) = (label.as_mut_ptr().cast(), label.len() as CK_ULONG);
        let mut template = CK_ATTRIBUTE { type_: CKA_LABEL, pValue: value, ulValueLen: len };
        let mut found = 0;
        REAL.C_FindObjectsInit.unwrap()(session, &mut template, 1);
        REAL.C_FindObjects.unwrap()(session, &mut key, 1, &mut found);
        REAL.C_FindObjectsFinal.unwrap()(session);
        assert_eq!(found, 1, "the token has no key labelled {label}");
    }
    key
}
