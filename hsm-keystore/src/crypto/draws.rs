//! Random bytes for data keys and their ciphertexts, with one call to the kernel for many requests.

use std::cell::{Cell, RefCell};

use super::fill_random;

/// The most that is drawn ahead.
const CAPACITY: usize = 2048;

thread_local! {
    /// How many requests may yet want bytes. It is zero outside [`drawing_once`].
    static EXPECTED: Cell<usize> = const { Cell::new(0) };
    /// Zeros, but for the first so many bytes.
    static AHEAD: RefCell<([u8; CAPACITY], usize)> = const { RefCell::new(([0; CAPACITY], 0)) };
}

/// Forgets what was drawn ahead, also after a panic.
struct Forget;

/// Lets the `requests` that `work` serves share a call to the kernel. Nothing that was drawn
/// outlasts `work`, which must not wait, so a snapshot holds no bytes for requests yet to arrive.
pub fn drawing_once<T>(requests: usize, work: impl FnOnce() -> T) -> T {
    let _forget = Forget;
    EXPECTED.set(requests);
    work()
}

pub(super) fn draw(bytes: &mut [u8]) {
    let expected = EXPECTED.replace(EXPECTED.get().saturating_sub(1));
    AHEAD.with_borrow_mut(|(ahead, left)| {
        if bytes.len() > *left {
            let shares = expected.min(CAPACITY / bytes.len());
            if shares < 2 {
                return fill_random(bytes);
            }
            *left = shares * bytes.len();
            fill_random(&mut ahead[..*left]);
        }
        *left -= bytes.len();
        let taken = &mut ahead[*left..][..bytes.len()];
        bytes.copy_from_slice(taken);
        taken.fill(0);
    });
}

impl Drop for Forget {
    fn drop(&mut self) {
        EXPECTED.set(0);
        AHEAD.with_borrow_mut(|(ahead, left)| ahead[..std::mem::take(left)].fill(0));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_bytes_are_given_twice_and_none_outlast_the_work() {
        let mut seen = HashSet::from([[0; 12]]);
        for (requests, lengths) in [(0, 3), (1, 3), (5, 2), (5, 9), (1000, 200)] {
            drawing_once(requests, || {
                for length in [60, 24, 0, 60, 3000, 36].into_iter().cycle().take(lengths) {
                    let mut bytes = vec![0; length];
                    draw(&mut bytes);
                    assert!(bytes.as_chunks::<12>().0.iter().all(|chunk| seen.insert(*chunk)));
                }
            });
            draw(&mut [0; 60]);
            assert_eq!(AHEAD.with_borrow(|ahead| *ahead), ([0; CAPACITY], 0));
        }
    }
}
