//! Turns PKCS#11 return codes into faults that say what to do next.

use cryptoki::context::Function;
use cryptoki::error::{Error, RvError as Code};

use crate::hsm::error::Fault;

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let Error::Pkcs11(code, function) = error else {
            return Self::Ambiguous(error.to_string());
        };
        let what = format!("C_{function:?} returned {}", name_of(code));
        match code {
            // Google's library gives this code for any call that its service refuses, a bad tag too.
            Code::DeviceError if matches!(function, Function::Decrypt) => Self::Ambiguous(what),
            // NetHSM's answer to a wrong PIN.
            Code::UserTypeInvalid if matches!(function, Function::Login) => rejected_pin(&what),
            Code::ArgumentsBad if matches!(function, Function::Initialize) => {
                Self::Misconfigured(format!(
                    "the module refused to start ({what}); see that its own configuration and variables are set"
                ))
            }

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
            | Code::PinLocked => rejected_pin(&what),

            // `BufferTooSmall` is here since NSS leaves the GCM tag out of the room that it asks for.
            Code::ActionProhibited
            | Code::ArgumentsBad
            | Code::AttributeReadOnly
            | Code::AttributeTypeInvalid
            | Code::AttributeValueInvalid
            | Code::BufferTooSmall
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

fn rejected_pin(what: &str) -> Fault {
    Fault::Pin(format!("the token rejected the PIN ({what})"))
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
