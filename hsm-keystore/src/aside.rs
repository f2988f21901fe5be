//! Keeps a rare branch out of a busy future.

use std::pin::Pin;
use std::task::{Context, Poll};

struct Aside<F>(Pin<Box<F>>);

/// A box alone keeps the caller's future small, but the compiler still merges the branch's stack
/// frame into the caller's, and then every call probes each page of it.
#[inline(never)]
pub fn aside<F: Future>(make: impl FnOnce() -> F) -> impl Future<Output = F::Output> {
    Aside(Box::pin(make()))
}

impl<F: Future> Future for Aside<F> {
    type Output = F::Output;

    #[inline(never)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<F::Output> {
        self.0.as_mut().poll(context)
    }
}
