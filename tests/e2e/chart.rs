//! The Helm chart as Helm and Kubernetes judge it, and the commands and probe that it relies on.
//! tests/system runs its containers.

use std::os::unix::net::UnixStream;

use kesbox_harness::chart::{helm, object, render};
use kesbox_harness::{
    ApiServer, Daemon, Method, Node, Run, Signal, Token, assert_mentions, eventually,
};
use serde_json::{Value, json};

fn with_every_option() -> Value {
    let standby = json!({"key": Token::uri("spare"), "socket": "/run/hsm/spare/private/socket"});
    let mounts = json!([{"name": "more", "mountPath": "/etc/more"}]);
    json!({
        "trust": "{}\n",
        "envSecret": "s3",
        "workers": {"spare": {
            "module": "libspare.so", "secret": "spare", "image": "spare",
            "env": {"LEVEL": "1", "NOTE": "a: \"b\"\n"}, "volumeMounts": mounts,
        }},
        "config": {"address": "[::]:7374", "hsm": {"standby": [standby]}},
        "storage": {"className": "fast"},
        "volumes": [{"name": "more", "configMap": {"name": "more"}}],
        "volumeMounts": mounts,
        "imagePullSecrets": [{"name": "registry"}],
        "podAnnotations": {"team": "keys"},
        "podSecurityContext": {"runAsUser": null, "runAsGroup": null, "fsGroup": null},
        "serviceAccountName": "keys",
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"hsm": "near"},
        "tolerations": [{"key": "keys", "operator": "Exists"}],
    })
}

#[test]
#[ignore = "needs conda-forge"]
fn helm_and_a_restricted_namespace_accept_it() {
    let mut cluster = ApiServer::configured();
    cluster.restart(&[]);
    let labels = json!({
        "pod-security.kubernetes.io/enforce": "restricted",
        "pod-security.kubernetes.io/warn": "restricted",
    });
    let namespace = json!({"metadata": {"name": "keys", "labels": labels}});
    cluster.send(Method::POST, "/api/v1/namespaces", &namespace);
    let dry_run = |object: &Value| {
        let version = object["apiVersion"].as_str().unwrap();
        let group = if version == "v1" { "api" } else { "apis" };
        let kind = object["kind"].as_str().unwrap().to_lowercase();
        format!("/{group}/{version}/namespaces/keys/{kind}s?dryRun=All&fieldValidation=Strict")
    };

    for values in [json!({"trust": "{}"}), with_every_option()] {
        helm(&["lint", "--strict"], &values).success();
        let objects = render(&values);
        assert_eq!(objects.len(), 5);
        // The level is enforced on pods alone, so make one as the StatefulSet's controller would.
        let mut pod = object(&objects, "StatefulSet")["spec"]["template"].clone();
        (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
        pod["metadata"]["name"] = "kesbox-0".into();
        let claim = json!({"name": "state", "persistentVolumeClaim": {"claimName": "state"}});
        pod["spec"]["volumes"].as_array_mut().unwrap().push(claim);
        for object in objects.iter().chain([&pod]) {
            cluster.send(Method::POST, &dry_run(object), object);
        }

        pod["spec"]["securityContext"]["runAsNonRoot"] = false.into();
        let refusal = cluster.client.request(Method::POST, &dry_run(&pod)).json(&pod).send();
        assert_mentions(&refusal.unwrap().text().unwrap(), &["violates PodSecurity"]);
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn values_that_cannot_work_are_refused() {
    let hsm = |hsm| json!({"config": {"hsm": hsm}});
    for (mut values, reason) in [
        (json!({"image": "", "workers": {"main": {"module": ""}}}), "image, workers.main.module"),
        (json!({"replica": 2}), "replica"),
        (json!({"tlsSecret": "kesbox-hsm"}), "a Secret of its own"),
        (hsm(json!({"pin_file": "pin"})), "give them under workers"),
        (hsm(json!({"standby": [{"socket": "/run/hsm/spare"}]})), "no worker listens"),
        (json!({"config": {"state": "/tmp/state"}}), "would lose the audit log"),
    ] {
        values["trust"] = "{}".into();
        assert_mentions(&helm(&["template"], &values).failure(), &[reason]);
    }
    assert_mentions(&helm(&["template"], &json!({})).failure(), &["set these values: trust"]);
    helm(&["template"], &json!({"config": {"bundles": null}})).success();
}

#[test]
#[ignore = "needs conda-forge"]
fn only_a_setting_that_needs_a_restart_replaces_the_pods() {
    let pod = |config| {
        let objects = render(&json!({"trust": "{}", "config": config}));
        object(&objects, "StatefulSet")["spec"]["template"].clone()
    };
    let usual = pod(json!({}));
    assert_eq!(pod(json!({"cache": {"expiry": {"any": "1h"}}})), usual);
    assert_ne!(pod(json!({"audit": {"budget": "2GiB"}})), usual);
}

fn listener(node: &Node) -> Daemon {
    let mut command = node.command(&["hsm", "worker", Token::MODULE]);
    command.arg(node.token.pin_file()).arg(node.path("logins"));
    let mut listener = Daemon::start(command.arg("--listen").arg(node.path("run/socket")));
    listener.wait_for_line("listening on");
    listener
}

#[test]
fn a_listener_bounds_and_reaps_its_workers_and_a_node_is_warm_only_within_its_lease() {
    let mut node = Node::configured();
    let mut first = listener(&node);
    let idle = [(); 17].map(|()| UnixStream::connect(node.path("run/socket")).unwrap());
    first.wait_for_line("16 workers are running");
    drop(idle);
    eventually("the workers are gone", || first.children().is_empty());
    // This leaves its socket behind.
    first.end(Signal::SIGKILL);

    let mut second = listener(&node);
    let hsm = json!({"key": Token::uri("wrap-1"), "socket": "run/socket", "timeout": "30s"});
    node.set("hsm", hsm).set("cache.expiry.any", "1h").init().start();
    let client = node.root_client();
    client.create_key("key");
    let workers = second.children();
    assert!(second.end(Signal::SIGTERM).success());
    for worker in workers {
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(worker as i32), Signal::SIGKILL);
    }
    eventually("the outage shows", || client.get("/v1/ready").status != 200);
    client.get("/v1/ready?warm=true").ok();

    node.set("cache.expiry.any", "1s");
    eventually("the lease ends", || client.get("/v1/ready?warm=true").status != 200);
    let _third = listener(&node);
    eventually("service returns", || client.get("/v1/ready?warm=true").status == 200);
}

#[test]
fn a_repeated_join_changes_nothing_and_never_creates_a_store() {
    let mut first = Node::configured();
    let mut second = first.sibling();
    second.set("keystore.sqlite.path", first.path("keys.db").to_str());
    let join = ["init", "--join", "--if-needed"];
    assert_mentions(&second.local(&join).fails(), &["no key store"]);
    assert_eq!(first.local(&["init", "--no-recovery", "--if-needed"]).run().code, Some(2));

    first.init();
    assert_mentions(&second.local(&join).succeeds(), &["has joined the key store"]);
    second.set("hsm.module", "/no/such/module.so");
    assert_mentions(&second.local(&join).succeeds(), &["already"]);

    std::fs::write(second.path("state/store-seen.db"), [7; 4096]).unwrap();
    assert_mentions(&second.local(&join).fails(), &["store-seen.db"]);
    std::fs::remove_file(first.start().stop().path("state/store-seen.db")).unwrap();
    assert_mentions(&first.local(&join).fails(), &["store-seen.db is lost"]);
}
