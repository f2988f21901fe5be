//! The read-only views of policies and identities.

use kesbox_harness::{Credentials, Node};
use serde_json::{Value, json};

use super::{fields, on_every_transport};

fn node_with_policies() -> (Node, Credentials) {
    let mut node = Node::configured();
    let app = node.pki.client();
    node.policy("my-app", &["/v1/status", "/v1/key/create/a*"], &["/v1/key/create/ab"], &[&app]);
    node.policy("unused", &[], &[], &[]).init().start();
    (node, app)
}

/// The reply without its `created_at`, which must be a time.
fn undated(mut reply: Value) -> Value {
    let date = reply.as_object_mut().unwrap().remove("created_at").unwrap();
    date.as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    reply
}

#[test]
fn policies_are_described_read_and_listed() {
    let (node, _) = node_with_policies();
    let root = &node.root.identity;
    on_every_transport(&node, &node.root, |client, _| {
        let described = undated(client.get("/v1/policy/describe/my-app").json());
        assert_eq!(described, json!({"name": "my-app", "created_by": root}));
        let expected = json!({
            "name": "my-app",
            "allow": {"/v1/status": {}, "/v1/key/create/a*": {}},
            "deny": {"/v1/key/create/ab": {}},
            "created_by": root,
        });
        assert_eq!(undated(client.get("/v1/policy/read/my-app").json()), expected);
        assert_eq!(
            fields(&client.get("/v1/policy/read/unused").json()),
            "created_at created_by name"
        );

        for (rest, names) in
            [("", json!(["my-app", "unused"])), ("/my-*", json!(["my-app"])), ("/x", json!([]))]
        {
            let listing = client.get(&format!("/v1/policy/list{rest}")).json();
            assert_eq!(listing, json!({"names": names, "continue_at": ""}));
        }
        for operation in ["describe", "read"] {
            client
                .get(&format!("/v1/policy/{operation}/absent"))
                .is_error(404, "policy does not exist");
            let message = "policy name 'a.b' is empty, too long or contains invalid characters";
            client.get(&format!("/v1/policy/{operation}/a.b")).is_error(400, message);
        }
    });
}

#[test]
fn identities_are_described_and_listed() {
    let (node, app) = node_with_policies();
    let (root, app) = (&node.root.identity, &app.identity);
    on_every_transport(&node, &node.root, |client, _| {
        let describe = |identity: &str| client.get(&format!("/v1/identity/describe/{identity}"));
        assert_eq!(undated(describe(root).json()), json!({"admin": true}));
        assert_eq!(undated(describe(app).json()), json!({"policy": "my-app", "created_by": root}));
        describe(&"0".repeat(64)).is_error(404, "identity does not exist");
        describe("nobody").is_error(404, "identity does not exist");
        describe("a.b")
            .is_error(400, "identity 'a.b' is empty, too long or contains invalid characters");

        let all = json!({"identities": [root.min(app), root.max(app)], "continue_at": ""});
        assert_eq!(client.get("/v1/identity/list/").json(), all);
        let some = client.get(&format!("/v1/identity/list/{}*", &app[..20])).json();
        assert_eq!(some["identities"], json!([app]));

        let own = undated(client.get("/v1/identity/self/describe").json());
        assert_eq!(own, json!({"identity": root, "admin": true}));
    });
}

#[test]
fn anyone_with_a_policy_can_describe_itself_in_the_shape_the_sdk_reads() {
    let (node, app) = node_with_policies();
    on_every_transport(&node, &app, |client, _| {
        let expected = json!({
            "identity": app.identity,
            "policy": "my-app",
            "allow": {"/v1/status": {}, "/v1/key/create/a*": {}},
            "deny": {"/v1/key/create/ab": {}},
            "created_by": node.root.identity,
        });
        assert_eq!(undated(client.get("/v1/identity/self/describe").json()), expected);
    });
    let stranger = node.client(&node.pki.client());
    stranger.get("/v1/identity/self/describe").is_error(404, "identity does not exist");
}
