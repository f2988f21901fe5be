//! One token: finding it, logging in, and a session for each call in flight.

use std::path::Path;

use cryptoki::context::Pkcs11;
use cryptoki::error::{Error, RvError};
use cryptoki::session::{Session, SessionState, UserType};
use cryptoki::slot::{Limit, Slot, TokenInfo};
use cryptoki::types::AuthPin;
use parking_lot::Mutex;

use super::module;
use crate::hsm::error::Fault;
use crate::hsm::{Pin, TokenUri};

pub struct Token {
    library: Pkcs11,
    slot: Slot,
    info: TokenInfo,
    attributes: Vec<(&'static str, String)>,
    idle: Mutex<Vec<Session>>,
    /// Closing the last session logs out, so this one does no work and is never closed.
    login: Mutex<Session>,
    /// Kept only for a token that wants a login on each session, as NetHSM does.
    pin_for_sessions: Mutex<Option<AuthPin>>,
}

/// The token's word that one more wrong PIN would not lock it.
pub struct SpareAttempt {
    /// Whether the token has seen a wrong PIN since the last login. Not all tokens tell.
    pub follows_wrong_pin: bool,
}

impl Token {
    /// Loads the module and finds the one token that `uri` selects.
    pub fn find(module: &Path, uri: &TokenUri) -> Result<Self, Fault> {
        let library = module::load(module)?;
        // A fault in someone else's slot is no reason to refuse ours.
        let mut unreadable = String::new();
        let (mut selected, others): (Vec<_>, Vec<_>) = (library.get_slots_with_token()?)
            .into_iter()
            .filter_map(|slot| {
                let note = |error| {
                    unreadable += &format!("; the token in slot {slot} cannot be read: {error}")
                };
                describe(&library, slot).map_err(note).ok()
            })
            .filter(|(_, info, _)| info.token_initialized())
            .partition(|(_, _, attributes)| uri.selects(attributes));
        if selected.len() > 1 {
            let tokens = list(selected.iter().map(|(_, info, _)| info));
            let problem = format!("{uri} selects several tokens ({tokens}); add ;serial=SERIAL");
            return Err(Fault::Misconfigured(problem));
        }
        let Some((slot, info, attributes)) = selected.pop() else {
            let tokens = list(others.iter().map(|(_, info, _)| info));
            let advice = module::access_advice();
            return Err(Fault::Broken(format!(
                "no token matches {uri}; the module has {tokens}{unreadable}; {advice}"
            )));
        };
        let login = Mutex::new(library.open_rw_session(slot)?);
        Ok(Self {
            library,
            slot,
            info,
            attributes,
            idle: Mutex::default(),
            login,
            pin_for_sessions: None.into(),
        })
    }

    /// Refuses to use up a PIN's last attempt, which belongs to a person.
    pub fn spare_attempt(&self) -> Result<SpareAttempt, Fault> {
        // Asked anew: another process may have spent an attempt since the token was found.
        let info = self.library.get_token_info(self.slot)?;
        let state = match (info.user_pin_locked(), info.user_pin_final_try()) {
            (true, _) => "is locked; have its security officer unlock it",
            (_, true) => {
                "has one attempt left; log in once with the vendor's tool to reset the count"
            }
            _ => return Ok(SpareAttempt { follows_wrong_pin: info.user_pin_count_low() }),
        };
        Err(Fault::Pin(format!("the PIN of token {:?} {state}", self.label())))
    }

    pub fn log_in(&self, _: SpareAttempt, pin: &Pin) -> Result<(), Fault> {
        let pin = AuthPin::from(pin.expose());
        match self.login.lock().login(UserType::User, Some(&pin)) {
            Err(Error::Pkcs11(RvError::UserAlreadyLoggedIn, _)) => Err(Fault::Misconfigured(
                "this process is logged in to the token already, so the PIN cannot be checked"
                    .into(),
            ))?,
            result => result?,
        }
        let second = self.library.open_rw_session(self.slot);
        let state = second.and_then(|session| Ok(session.get_session_info()?.session_state()));
        *self.pin_for_sessions.lock() = matches!(state, Ok(SessionState::RwPublic)).then_some(pin);
        Ok(())
    }

    pub fn with_session<T>(
        &self,
        work: impl FnOnce(&Session) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let idle = self.idle.lock().pop();
        let session = idle.map_or_else(|| self.open_session(), Ok)?;
        // A failure may leave an operation active, so that session is closed instead.
        let result = work(&session)?;
        self.idle.lock().push(session);
        Ok(result)
    }

    fn open_session(&self) -> Result<Session, Fault> {
        let session = self.library.open_rw_session(self.slot)?;
        // After one failure the PIN is gone, so only a new worker, which keeps count, tries it again.
        let mut kept = self.pin_for_sessions.lock();
        if let Some(pin) = kept.take() {
            let outcome = session.login(UserType::User, Some(&pin));
            outcome.map_err(|error| Fault::Broken(format!("a session's login failed: {error}")))?;
            *kept = Some(pin);
        }
        Ok(session)
    }

    /// Lets the module release what it holds on the device. No call may be in flight.
    pub fn finalize(self) {
        let Self { library, idle, login, .. } = self;
        drop((idle, login));
        let _ = library.finalize();
    }

    /// The token's attributes, by their names in a URI.
    pub fn attributes(&self) -> &[(&'static str, String)] {
        &self.attributes
    }

    pub fn label(&self) -> &str {
        self.info.label()
    }

    pub fn serial(&self) -> &str {
        self.info.serial_number()
    }

    pub fn max_sessions(&self) -> Option<u64> {
        match self.info.max_rw_session_count() {
            Limit::Max(limit) => Some(limit),
            Limit::Unavailable | Limit::Infinite => None,
        }
    }
}

type Description = (Slot, TokenInfo, Vec<(&'static str, String)>);

fn describe(library: &Pkcs11, slot: Slot) -> Result<Description, Error> {
    let token = library.get_token_info(slot)?;
    let slot_info = library.get_slot_info(slot)?;
    let module = library.get_library_info()?;
    let version = module.library_version();
    let attributes = vec![
        ("token", token.label().into()),
        ("manufacturer", token.manufacturer_id().into()),
        ("model", token.model().into()),
        ("serial", token.serial_number().into()),
        ("slot-id", slot.id().to_string()),
        ("slot-description", slot_info.slot_description().into()),
        ("slot-manufacturer", slot_info.manufacturer_id().into()),
        ("library-description", module.library_description().into()),
        ("library-manufacturer", module.manufacturer_id().into()),
        ("library-version", format!("{}.{}", version.major(), version.minor())),
    ];
    Ok((slot, token, attributes))
}

fn list<'a>(tokens: impl Iterator<Item = &'a TokenInfo>) -> String {
    let names: Vec<_> = (tokens.take(20))
        .map(|token| format!("{:?} with serial {:?}", token.label(), token.serial_number()))
        .collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}
