//! Turns PKCS#11 return codes into faults that say what to do next.

use cryptoki::error::{Error, RvError as Code};

use crate::hsm::error::Fault;

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let Error::Pkcs11(code, function) = error else {
            return Self::Ambiguous(error.to_string());
        };
        let what = format!("C_{function:?} returned {}", name_of(code));
        match code {
            Code::CryptokiNotInitialized
            | Code::DeviceError
            | Code::DeviceRemoved
            | Code::KeyHandleInvalid
            | Code::ObjectHandleInvalid
            | Code::OperationActive
            | Code::SessionClosed
            | Code::SessionHandleInvalid
            | Code::SlotIdInvalid
            | Code::TokenNotPresent
            | Code::TokenNotRecognized
            | Code::UserNotLoggedIn => Self::Broken(what),

            Code::SessionCount => Self::Exhausted(format!("{what}; lower hsm.sessions")),
            Code::DeviceMemory | Code::HostMemory => Self::Exhausted(what),

            Code::PinExpired
            | Code::PinIncorrect
            | Code::PinInvalid
            | Code::PinLenRange
            | Code::PinLocked => Self::Pin(format!("the token rejected the PIN ({what})")),

            Code::ActionProhibited
            | Code::ArgumentsBad
            | Code::AttributeReadOnly
            | Code::AttributeTypeInvalid
            | Code::AttributeValueInvalid
            | Code::CurveNotSupported
            | Code::DomainParamsInvalid
            | Code::FunctionNotSupported
            | Code::KeyFunctionNotPermitted
            | Code::KeySizeRange
            | Code::KeyTypeInconsistent
            | Code::MechanismInvalid
            | Code::MechanismParamInvalid
            | Code::TemplateIncomplete
            | Code::TemplateInconsistent
            | Code::TokenWriteProtected => Self::Misconfigured(format!(
                "the token does not allow this ({what}); `kesbox hsm check` shows what it does"
            )),

            _ => Self::Ambiguous(what),
        }
    }
}

/// The name that vendors' manuals use, such as `CKR_PIN_INCORRECT`.
fn name_of(code: Code) -> String {
    if let Code::VendorDefined(number) | Code::UnknownErrorCode(number) = code {
        return format!("code {number:#x}");
    }
    format!("{code:?}").chars().fold("CKR".into(), |mut name: String, letter| {
        name.extend(letter.is_ascii_uppercase().then_some('_'));
        name.push(letter.to_ascii_uppercase());
        name
    })
}
