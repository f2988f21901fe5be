//! Which threads may interrupt another when they are woken.
//!
//! A change passes through five threads. If each interrupts the one that feeds it, concurrent
//! changes go through one by one, and share fewer trips to the HSM, the audit log and the store.

use nix::libc::{self, SCHED_BATCH, SCHED_OTHER};

/// Holds for the calling thread, and for the threads and processes that it starts. It changes
/// nobody's share of the CPU, leaves any other policy alone, and may be refused at no harm.
#[allow(unsafe_code)]
pub fn set_may_interrupt(may_interrupt: bool) {
    let policy = if may_interrupt { SCHED_OTHER } else { SCHED_BATCH };
    // SAFETY: both calls concern this thread, and the second only reads a whole `sched_param`.
    unsafe {
        if [SCHED_OTHER, SCHED_BATCH].contains(&libc::sched_getscheduler(0)) {
            libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 });
        }
    }
}
