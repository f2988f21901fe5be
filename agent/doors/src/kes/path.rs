//! Paths that name no route as they stand.

use kesbox_policy::Request;

/// Longer than any route with its name in escapes. A redirect repeats the path, and is held in
/// memory for as long as its client, who may be anyone, leaves it unread.
const REDIRECT_LIMIT: usize = 512;

/// Where to redirect a path that has `//`, `.` or `..` parts, or lacks its route's final slash.
pub fn corrected(raw: &str) -> Option<String> {
    if raw.len() > REDIRECT_LIMIT {
        return None;
    }
    let mut parts = Vec::new();
    for part in raw.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    let clean = format!("/{}", parts.join("/"));
    let with_slash = format!("{clean}/");
    let lacks_slash = Request::parse(&clean).is_none() && Request::parse(&with_slash).is_some();
    let keeps_slash = raw.ends_with('/') && !parts.is_empty();
    Some(if lacks_slash || keeps_slash { with_slash } else { clean }).filter(|path| path != raw)
}

#[cfg(test)]
mod tests {
    use super::corrected;

    #[test]
    fn corrects_only_what_needs_it() {
        for (raw, expected) in [
            ("/v1//status", Some("/v1/status")),
            ("//example.org/x", Some("/example.org/x")),
            ("/v1/key/generate/a/../b", Some("/v1/key/generate/b")),
            ("/v1/key/generate/.", Some("/v1/key/generate/")),
            ("/v1/key/create", Some("/v1/key/create/")),
            ("/../..", Some("/")),
            ("/v1/key/list", None),
            ("/v1/key/create/", None),
            ("/v1/key/create/a.b", None),
            ("/v1/status/", None),
            ("/", None),
            (&"//a".repeat(200), None),
        ] {
            assert_eq!(corrected(raw).as_deref(), expected, "{raw}");
        }
    }
}
