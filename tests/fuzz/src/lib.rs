//! What each fuzz target does with an input. `make fuzz` runs them, and a test replays the seeds.
//!
//! Each `check` panics if a property is broken, and returns whether the input was accepted by an
//! innermost parser.

pub mod archive;
pub mod audit;
pub mod bundle;
pub mod config;
pub mod credentials;
pub mod kes;
pub mod kms;
pub mod messages;
pub mod request;
pub mod rules;
pub mod store;
mod support;
pub mod take_over;
pub mod transit;

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    /// A seed that is no longer accepted means that its target no longer reaches the parser.
    /// Those that once showed a fault in refusing are named `refused-…`.
    fn replay(target: &str, check: fn(&[u8]) -> bool) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(target);
        let seeds = Vec::from_iter(folder.read_dir().unwrap().map(Result::unwrap));
        assert!(!seeds.is_empty());
        for seed in seeds {
            println!("{}", seed.path().display());
            let input = fs::read(seed.path()).unwrap();
            let is_refused = seed.file_name().to_string_lossy().starts_with("refused-");
            assert_eq!(check(&input), !is_refused);
            check(&input[..input.len() / 2]);
        }
    }

    macro_rules! replay {
        ($($target:ident)*) => {$(
            #[test]
            fn $target() {
                replay(stringify!($target), $target::check);
            }
        )*};
    }

    replay!(archive audit bundle config credentials kes kms messages request rules store take_over transit);
}
