//! The API as an OpenAPI document, generated from the route table.

use kesbox_policy::Operation;
use serde_json::{Map, Value, json};

use super::VERSION;
use crate::routes::route;

pub(super) fn document() -> Value {
    let paths = Operation::ALL.into_iter().map(|operation| {
        let route = route(operation);
        let mut description = json!({"summary": route.summary});
        let mut path = operation.path().to_owned();
        if operation.takes_argument() {
            path += "{name}";
            description["parameters"] = json!([
                {"name": "name", "in": "path", "required": true, "schema": {"type": "string"}}
            ]);
        }
        (path, json!({route.method.as_str().to_lowercase(): description}))
    });
    json!({
        "openapi": "3.1.0",
        "info": {"title": "kesbox", "version": VERSION},
        "paths": paths.collect::<Map<_, _>>(),
    })
}
