//! The API as an OpenAPI document, generated from the route table.

use kesbox_policy::Operation;
use serde_json::{Map, Value, json};

use super::reply::JSON;
use crate::kes::wire::NDJSON;
use kesbox_node::VERSION;
use kesbox_node::routes::route;

pub(super) fn document() -> Value {
    json!({
        "openapi": "3.1.0",
        "info": {"title": "kesbox", "version": VERSION},
        "components": {"securitySchemes": {"certificate": {"type": "mutualTLS"}}},
        "security": [{"certificate": []}],
        "paths": Operation::ALL.into_iter().map(path_item).collect::<Map<_, _>>(),
    })
}

fn path_item(operation: Operation) -> (String, Value) {
    let (route, (request, reply)) = (route(operation), bodies(operation));
    let mut description = json!({
        "operationId": format!("{operation:?}"),
        "summary": route.summary,
        "responses": {
            "200": {"description": "Success", "content": content(&reply)},
            "default": {"description": "An error", "content": content(&json!({"message": "text"}))},
        },
    });
    if !request.is_null() {
        description["requestBody"] = json!({"content": content(&request)});
    }
    let mut path = operation.path().to_owned();
    if operation.takes_argument() {
        let name = if operation.is_listing() { "prefix" } else { "name" };
        path += &format!("{{{name}}}");
        description["parameters"] =
            json!([{"name": name, "in": "path", "required": true, "schema": {"type": "string"}}]);
    }
    if operation == Operation::Ready {
        let meaning = "Pass for as long as cached keys are served";
        description["parameters"] = json!([
            {"name": "warm", "in": "query", "description": meaning, "schema": {"type": "boolean"}}
        ]);
    }
    (path, json!({route.method.as_str().to_lowercase(): description}))
}

/// The request and the reply: nothing, a media type, or a shape that [`schema`] reads.
fn bodies(operation: Operation) -> (Value, Value) {
    use Operation::*;
    let none = Value::Null;
    let context = json!({"context?": "bytes"});
    let sealed = json!({"ciphertext": "bytes", "context?": "bytes"});
    let (plaintext, ciphertext) = (json!({"plaintext": "bytes"}), json!({"ciphertext": "bytes"}));
    let data_key = json!({"plaintext": "bytes", "ciphertext": "bytes"});
    let key = json!({
        "name": "text", "algorithm": "text", "created_at": "time", "created_by?": "text",
        "version?": "integer", "version_created_at?": "time", "version_created_by?": "text",
        "protected?": "boolean",
    });
    let versions = json!({"name": "text", "versions": [{
        "number": "integer", "id": "text", "state": "text", "algorithm": "text",
        "created_at": "time", "created_by?": "text", "deleted_at?": "time",
        "deletion?": "text", "last_used_at?": "time",
    }]});
    let reply = match operation {
        KeyGenerate => return (context, data_key),
        KeyDecrypt => return (sealed, plaintext),
        KeyEncrypt => return (json!({"plaintext?": "bytes", "context?": "bytes"}), ciphertext),
        KeyHmac => return (json!({"message?": "bytes"}), json!({"hmac": "bytes"})),
        KeyRewrap => return (sealed, ciphertext),
        KeyBulkGenerate => return (json!([context]), json!([data_key])),
        KeyBulkDecrypt => {
            return (json!([sealed]), json!([plaintext]));
        }
        KeyImport => return (json!({"key": "bytes", "cipher": "text"}), none),
        KeyRestore => return (json!({"versions?": ["text"]}), key),
        KeyRetire | KeyPurge => return (json!({"versions": ["text"]}), versions),
        BundlePush => return (json!("application/gzip"), json!("object")),
        KeyCreate | KeyDelete | Ready => Value::Null,
        KeyDescribe | KeyRotate | KeyRotateHmac => key,
        KeyVersions => versions,
        KeyList | KeyListDeleted | PolicyList => json!({"names": ["text"], "continue_at?": "text"}),
        PolicyDescribe | PolicyRead => json!({
            "name": "text", "allow?": "object", "deny?": "object",
            "created_at": "time", "created_by": "text",
        }),
        IdentityDescribe | IdentitySelf => json!({
            "identity?": "text", "admin?": "boolean", "policy?": "text", "allow?": "object",
            "deny?": "object", "created_at": "time", "created_by?": "text", "label?": "text",
            "bundle_version?": "integer", "blocked?": "object",
        }),
        IdentityList => json!({"identities": ["text"], "continue_at": "text"}),
        IdentityBlock => {
            let blocked = json!({
                "identity": "text", "block": "text", "at": "time", "by": "text",
                "admin": "boolean", "policy?": "text", "label?": "text",
            });
            return (json!({"name?": "text", "force?": "boolean"}), blocked);
        }
        Version => json!({"version": "text", "commit": "text"}),
        Api => {
            json!([{"method": "text", "path": "text", "max_body": "integer", "timeout": "integer"}])
        }
        Status => json!({
            "version": "text", "os": "text", "arch": "text", "uptime": "integer",
            "num_cpu": "integer", "num_cpu_used": "integer", "mem_heap_used": "integer",
            "mem_stack_used": "integer", "keystore_latency?": "integer",
            "keystore_unreachable?": "boolean", "keystore_unavailable?": "boolean",
        }),
        NodeStatus | OpenApi => json!("object"),
        Metrics | NodeMetrics => json!("text/plain"),
        AuditLog | ErrorLog => json!(NDJSON),
        BundleActive => json!("application/gzip"),
    };
    (none, reply)
}

fn content(body: &Value) -> Value {
    match body {
        Value::Null => json!({}),
        Value::String(media_type) if media_type.contains('/') => json!({media_type: {}}),
        shape => json!({JSON: {"schema": schema(shape)}}),
    }
}

/// A shape looks like its JSON, with types for values and `?` after optional names.
fn schema(shape: &Value) -> Value {
    match shape {
        Value::Array(items) => json!({"type": "array", "items": schema(&items[0])}),
        Value::Object(fields) => {
            let property = |(name, shape): (&String, _)| (name.replace('?', ""), schema(shape));
            json!({
                "type": "object",
                "properties": fields.iter().map(property).collect::<Map<_, _>>(),
                "required": fields.keys().filter(|name| !name.ends_with('?')).collect::<Vec<_>>(),
            })
        }
        _ if shape == "text" => json!({"type": "string"}),
        _ if shape == "bytes" => json!({"type": "string", "contentEncoding": "base64"}),
        _ if shape == "time" => json!({"type": "string", "format": "date-time"}),
        _ => json!({"type": shape}),
    }
}
