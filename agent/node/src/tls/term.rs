//! When a client's certificate should have been renewed.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use rustls::pki_types::CertificateDer;

use super::certificate;

/// How long before a certificate's end the warnings begin.
pub const EXPIRY_WARNING: SignedDuration = SignedDuration::from_hours(30 * 24);

#[derive(Clone, Copy)]
pub(crate) struct Term {
    pub due: Timestamp,
    pub end: Timestamp,
}

impl Term {
    pub fn of(own: &CertificateDer) -> Result<Self> {
        Self::cut_short(own, Timestamp::MAX)
    }

    /// `end` is that of the certificate's path.
    ///
    /// Issuers renew with a half or a third of the time left, so a certificate that lasts an hour
    /// is due only in its last sixth.
    pub fn cut_short(own: &CertificateDer, end: Timestamp) -> Result<Self> {
        let own = certificate::parse(own, false)?;
        let start = Timestamp::from_second(own.validity().not_before.timestamp())?;
        let end = end.min(certificate::expiry(&own));
        let notice = (end.duration_since(start) / 6).min(EXPIRY_WARNING);
        Ok(Self { due: end.checked_sub(notice)?, end })
    }
}
