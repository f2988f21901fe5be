//! Ending the process without running a vendor's exit handlers, which hang or crash when one of
//! its calls is still in flight.

#![allow(unsafe_code)]

pub fn now() -> ! {
    // SAFETY: `_exit` has no preconditions, touches no memory of ours and does not return.
    unsafe { nix::libc::_exit(0) }
}
