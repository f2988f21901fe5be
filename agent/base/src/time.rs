//! Times as people read them.

use jiff::Timestamp;

/// A time to the second, in UTC. KES dates its oldest keys to the year 1.
pub fn date(time: Timestamp) -> String {
    match time < Timestamp::UNIX_EPOCH {
        true => "unknown".into(),
        false => time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string(),
    }
}
