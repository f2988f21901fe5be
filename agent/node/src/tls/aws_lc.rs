//! The parts of AWS-LC that aws-lc-rs does not wrap: RFC 5280's path validation, host names, and
//! older ways of encrypting keys.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::net::IpAddr;
use std::ptr::{NonNull, null_mut};

use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use zeroize::Zeroizing;

/// From `openssl/x509.h`.
const POLICY_CHECK: c_ulong = 0x80;
const TRUSTED_FIRST: c_ulong = 0x8000;
const PARTIAL_CHAIN: c_ulong = 0x80000;
const NEVER_CHECK_SUBJECT: c_uint = 0x20;
/// From `openssl/nid.h`.
const ANY_POLICY: c_int = 746;

/// aws-lc-sys builds these but declares them only with a feature that slows every build. Their
/// names hold its version, so an upgrade does not link until they have been compared again.
macro_rules! declare {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        unsafe extern "C" {$(
            #[link_name = concat!("aws_lc_0_48_0_", stringify!($name))]
            fn $name($(_: $argument),*) $(-> $result)?;
        )*}
    };
}

type Object = *mut c_void;

declare! {
    fn d2i_X509(*mut Object, *mut *const u8, c_long) -> Object;
    fn X509_free(Object);
    fn X509_cmp(Object, Object) -> c_int;
    fn X509_check_host(Object, *const c_char, usize, c_uint, *mut *mut c_char) -> c_int;
    fn X509_check_ip(Object, *const u8, usize, c_uint) -> c_int;
    fn X509_STORE_new() -> Object;
    fn X509_STORE_free(Object);
    fn X509_STORE_add_cert(Object, Object) -> c_int;
    fn X509_STORE_CTX_new() -> Object;
    fn X509_STORE_CTX_free(Object);
    fn X509_STORE_CTX_init(Object, Object, Object, Object) -> c_int;
    fn X509_STORE_CTX_get0_param(Object) -> Object;
    fn X509_STORE_CTX_get0_chain(Object) -> Object;
    fn X509_STORE_CTX_get_error(Object) -> c_int;
    fn X509_STORE_CTX_get_current_cert(Object) -> Object;
    fn X509_VERIFY_PARAM_set_flags(Object, c_ulong) -> c_int;
    fn X509_VERIFY_PARAM_set_hostflags(Object, c_uint);
    fn X509_VERIFY_PARAM_set_time_posix(Object, i64);
    fn X509_VERIFY_PARAM_add0_policy(Object, Object) -> c_int;
    fn OBJ_nid2obj(c_int) -> Object;
    fn X509_verify_cert(Object) -> c_int;
    fn X509_verify_cert_error_string(c_long) -> *const c_char;
    fn OPENSSL_sk_new_null() -> Object;
    fn OPENSSL_sk_free(Object);
    fn OPENSSL_sk_push(Object, Object) -> usize;
    fn OPENSSL_sk_num(Object) -> usize;
    fn OPENSSL_sk_value(Object, usize) -> Object;
    fn BIO_new_mem_buf(*const c_void, isize) -> Object;
    fn BIO_vfree(Object);
    fn PEM_read_bio_PrivateKey(Object, *mut Object, Object, *const c_char) -> Object;
    fn EVP_PKEY_free(Object);
    fn EVP_PKEY2PKCS8(Object) -> Object;
    fn PKCS8_PRIV_KEY_INFO_free(Object);
    fn i2d_PKCS8_PRIV_KEY_INFO(Object, *mut *mut u8) -> c_int;
}

/// An object of AWS-LC's, with the function that frees it.
struct Owned(NonNull<c_void>, unsafe extern "C" fn(Object));

/// Why a path is not valid.
pub(super) struct Invalid {
    /// One of `X509_V_ERR_*`.
    pub code: c_int,
    pub reason: String,
    /// The index of the certificate at fault.
    pub culprit: usize,
}

/// Finds and validates a path from the first certificate to the last, which alone is trusted,
/// through any of the others. Returns the path's indexes. Usages are not checked.
pub(super) fn validate(all: &[&CertificateDer], now: UnixTime) -> Result<Vec<usize>, Invalid> {
    let unreadable = |culprit| Invalid { code: 1, reason: "it is not valid X.509".into(), culprit };
    let parsed = all.iter().enumerate().map(|(index, der)| parse(der).ok_or(unreadable(index)));
    let parsed = parsed.collect::<Result<Vec<_>, _>>()?;
    let [first, others @ .., anchor] = &parsed[..] else { return Err(unreadable(0)) };
    // SAFETY: each object is of the type that its function takes. The stack and the context only
    // borrow what is declared before them, and so dropped after them. The path's certificates
    // belong to the context and are not kept. The policy and the reason are static.
    unsafe {
        const MEMORY: &str = "AWS-LC has memory";
        let store = Owned::new(X509_STORE_new(), X509_STORE_free).expect(MEMORY);
        assert_eq!(X509_STORE_add_cert(store.get(), anchor.get()), 1, "{MEMORY}");
        let stack = Owned::new(OPENSSL_sk_new_null(), OPENSSL_sk_free).expect(MEMORY);
        assert!(others.iter().all(|link| OPENSSL_sk_push(stack.get(), link.get()) > 0), "{MEMORY}");
        let owned = Owned::new(X509_STORE_CTX_new(), X509_STORE_CTX_free).expect(MEMORY);
        let context = owned.get();
        assert_eq!(X509_STORE_CTX_init(context, store.get(), first.get(), stack.get()), 1);

        let settings = X509_STORE_CTX_get0_param(context);
        X509_VERIFY_PARAM_set_flags(settings, POLICY_CHECK | TRUSTED_FIRST | PARTIAL_CHAIN);
        // With no policy named, a chain that requires an explicit one could never pass.
        assert_eq!(X509_VERIFY_PARAM_add0_policy(settings, OBJ_nid2obj(ANY_POLICY)), 1, "{MEMORY}");
        // A common name is no host name, so constraints on DNS names do not apply to it.
        X509_VERIFY_PARAM_set_hostflags(settings, NEVER_CHECK_SUBJECT);
        X509_VERIFY_PARAM_set_time_posix(settings, now.as_secs().cast_signed());

        let index_of = |link: Object| {
            parsed.iter().rposition(|known| !link.is_null() && X509_cmp(known.get(), link) == 0)
        };
        if X509_verify_cert(context) != 1 {
            let code = X509_STORE_CTX_get_error(context);
            let reason = CStr::from_ptr(X509_verify_cert_error_string(code.into()));
            let culprit = index_of(X509_STORE_CTX_get_current_cert(context)).unwrap_or(0);
            return Err(Invalid { code, reason: reason.to_string_lossy().into(), culprit });
        }
        let path = X509_STORE_CTX_get0_chain(context);
        let links = (0..OPENSSL_sk_num(path)).map(|depth| index_of(OPENSSL_sk_value(path, depth)));
        links.collect::<Option<_>>().ok_or(unreadable(0))
    }
}

/// Whether a subject alternative name covers `name`.
pub(super) fn is_for(certificate: &CertificateDer, name: &ServerName) -> bool {
    let Some(parsed) = parse(certificate) else { return false };
    let address = match name {
        ServerName::IpAddress(address) => match IpAddr::from(*address) {
            IpAddr::V4(address) => Some(address.octets().to_vec()),
            IpAddr::V6(address) => Some(address.octets().to_vec()),
        },
        _ => None,
    };
    let host = name.to_str();
    let host = host.trim_end_matches('.');
    // SAFETY: both read no more than the length that they are given, and keep nothing.
    let outcome = unsafe {
        match address {
            Some(octets) => X509_check_ip(parsed.get(), octets.as_ptr(), octets.len(), 0),
            None => {
                let (text, length) = (host.as_ptr().cast(), host.len());
                X509_check_host(parsed.get(), text, length, NEVER_CHECK_SUBJECT, null_mut())
            }
        }
    };
    outcome == 1
}

/// Decrypts a PEM private key, and gives it as PKCS#8.
pub(super) fn decrypt_key(pem: &str, password: &str) -> Option<Vec<u8>> {
    let password = Zeroizing::new(CString::new(password).ok()?.into_bytes_with_nul());
    // SAFETY: the source borrows `pem` and is freed first. With no callback, the last argument is
    // a password that ends in NUL. The second encoding writes the length that the first gave.
    unsafe {
        let source = BIO_new_mem_buf(pem.as_ptr().cast(), pem.len().cast_signed());
        let source = Owned::new(source, BIO_vfree)?;
        let password = password.as_ptr().cast();
        let key = PEM_read_bio_PrivateKey(source.get(), null_mut(), null_mut(), password);
        let key = Owned::new(key, EVP_PKEY_free)?;
        let info = Owned::new(EVP_PKEY2PKCS8(key.get()), PKCS8_PRIV_KEY_INFO_free)?;
        let length = i2d_PKCS8_PRIV_KEY_INFO(info.get(), null_mut());
        let mut der = vec![0; usize::try_from(length).ok()?];
        (i2d_PKCS8_PRIV_KEY_INFO(info.get(), &mut der.as_mut_ptr()) == length).then_some(der)
    }
}

fn parse(der: &CertificateDer) -> Option<Owned> {
    let length = der.len().try_into().ok()?;
    // SAFETY: it reads at most `length` bytes, and returns a new certificate or null.
    unsafe { Owned::new(d2i_X509(null_mut(), &mut der.as_ptr(), length), X509_free) }
}

impl Owned {
    /// # Safety
    ///
    /// `object` is null, or has no other owner and is what `free` frees.
    unsafe fn new(object: Object, free: unsafe extern "C" fn(Object)) -> Option<Self> {
        NonNull::new(object).map(|object| Self(object, free))
    }

    fn get(&self) -> Object {
        self.0.as_ptr()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `new` demands it.
        unsafe { (self.1)(self.get()) }
    }
}
