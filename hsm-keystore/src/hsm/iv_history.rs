//! Catches a token that repeats a GCM IV, before the second record is stored.

use std::collections::HashSet;
use std::hash::BuildHasher;

/// At least this many of the latest IVs are remembered, and at most twice as many.
const GENERATION: usize = 16_384;

#[derive(Default)]
pub struct IvHistory {
    hasher: std::hash::RandomState,
    newer: HashSet<u64>,
    older: HashSet<u64>,
}

impl IvHistory {
    /// Remembers an IV, and says whether it is new.
    pub fn insert(&mut self, iv: &[u8]) -> bool {
        if self.newer.len() == GENERATION {
            self.older = std::mem::take(&mut self.newer);
        }
        let hash = self.hasher.hash_one(iv);
        self.newer.insert(hash) && !self.older.contains(&hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeat_is_seen_across_generations_in_bounded_memory() {
        let mut history = IvHistory::default();
        let end = 2 * GENERATION + 10;
        assert!((0..end).all(|n| history.insert(&n.to_be_bytes())));
        assert!(!history.insert(&(end - 1).to_be_bytes()));
        assert!(!history.insert(&(end - GENERATION).to_be_bytes()));
        assert!(history.newer.len() + history.older.len() <= 2 * GENERATION);
    }
}
