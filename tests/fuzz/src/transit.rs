//! The Transit door's paths and bodies. Its reader must agree with a plain one by serde_json.

use kesbox_doors::transit::fields::Fields;
use kesbox_doors::transit::items::Item;
use kesbox_doors::transit::route;
use kesbox_policy::Request;
use serde_json::Value;

pub fn check(input: &[u8]) -> bool {
    check_body(input) | str::from_utf8(input).is_ok_and(check_line)
}

/// `METHOD PATH`. Whatever the name, KES's path must name the route's own operation.
fn check_line(line: &str) -> bool {
    let Some((Ok(method), path)) =
        line.split_once(' ').map(|(method, path)| (method.parse(), path))
    else {
        return false;
    };
    let mounts = ["a/b".to_owned(), "transit".to_owned()];
    let Ok((route, name)) = route::find(&method, path, "", &mounts) else { return false };
    let judged = route.path(name);
    let request = Request::parse(&judged).unwrap();
    assert_eq!((request.operation(), request.argument()), (route.operation(), name));
    true
}

fn check_body(body: &[u8]) -> bool {
    let Ok(mut fields) = Fields::parse(body) else { return false };
    if let Ok(Value::Object(plain)) = serde_json::from_slice(body) {
        let mut fields = Fields::parse(body).unwrap();
        for (name, value) in plain {
            match (fields.text(&name), value) {
                (Ok(text), Value::String(plain)) => assert_eq!(text.unwrap(), plain),
                (Ok(text), plain) => assert_eq!(text.is_none(), plain.is_null()),
                (Err(_), plain) => assert!(plain.is_array() || plain.is_object()),
            }
        }
        assert_eq!(fields.warning(), None);
    }
    let Ok(batch) = fields.batch() else { return false };
    let mut items = batch.unwrap_or(vec![fields]);
    items.iter_mut().any(|item| Item::to_open(item).is_ok() | Item::to_encrypt(item).is_ok())
}
