//! Clients that a policy names by their issuer and a name.

use std::fs;
use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use kesbox_harness::{
    Bundle, Client, Credentials, Method, Pki, Protocol, Run, assert_mentions, eventually, kesbox,
};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, KeyPair, NameConstraints, SanType, date_time_ymd,
};
use rustls::sign::CertifiedKey;
use serde_json::{Value, json};

use super::site::*;

const SHOP: &str = "spiffe://example.org/ns/prod/sa/shop";
const HOST: &str = "shop.prod.example.org";
const NOTHING: [&str; 0] = [];

type Ca = CertifiedIssuer<'static, KeyPair>;

fn params(subject: &str, adjust: impl FnOnce(&mut CertificateParams)) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, subject);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    adjust(&mut params);
    params
}

fn key() -> KeyPair {
    KeyPair::generate().unwrap()
}

fn ca(subject: &str) -> Ca {
    Ca::self_signed(params(subject, |_| {}), key()).unwrap()
}

fn san(name: &str) -> SanType {
    let kind = if name.contains(':') { SanType::URI } else { SanType::DnsName };
    kind(name.try_into().unwrap())
}

/// A certificate for a new key, followed by its issuer's.
fn issue_with(
    site: &Site,
    issuer: &Ca,
    names: &[&str],
    adjust: impl FnOnce(&mut CertificateParams),
) -> Credentials {
    let mut leaf = params("workload", |leaf| leaf.is_ca = IsCa::NoCa);
    leaf.subject_alt_names = names.iter().copied().map(san).collect();
    adjust(&mut leaf);
    let key = key();
    site.node.pki.save(&key, &(leaf.signed_by(&key, issuer).unwrap().pem() + &issuer.pem()))
}

fn issue(site: &Site, issuer: &Ca, names: &[&str]) -> Credentials {
    issue_with(site, issuer, names, |_| {})
}

/// Its life runs from `age` seconds ago until `left` seconds from now.
fn aged(age: u64, left: u64) -> impl FnOnce(&mut CertificateParams) {
    move |params| {
        params.not_before = (SystemTime::now() - Duration::from_secs(age)).into();
        params.not_after = (SystemTime::now() + Duration::from_secs(left)).into();
    }
}

/// A policy that gives the use of `key` to these names.
fn policy(key: &str, issuer: &Ca, names: &[&str]) -> Value {
    let issued = names.iter().map(|name| json!({"name": name, "issuer": issuer.pem()}));
    let allow = [&format!("/v1/key/*/{key}"), "/v1/log/audit"];
    json!({"allow": allow, "issued": Vec::from_iter(issued)})
}

/// The site's own policies, under which `app` has key `a`, and these.
fn with(site: &Site, more: Value) -> Value {
    let mut policies = site.policies("a");
    policies.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    policies
}

fn serve(site: &Site, version: u64, more: Value) -> Bundle {
    let bundle = site.fleet.release(version, &site.node.root.identity, with(site, more));
    site.wait_for(&site.node, &bundle);
    bundle
}

/// The handshake checks nothing, so only the bundle's validation stands in the way.
fn unguarded() -> Site {
    let mut site = Site::configured();
    site.node.set("tls.auth", "off").start();
    site
}

fn usable_by(site: &Site, credentials: &Credentials) -> Vec<&'static str> {
    usable(&site.node.client(credentials))
}

fn block(site: &Site, who: &str) -> String {
    site.node.cli_as(&site.operator, &["identity", "block", who]).succeeds()
}

#[test]
fn only_a_valid_chain_to_the_issuer_earns_the_name() {
    let mut site = unguarded();
    let constrain = |root: &mut CertificateParams| {
        let excluded_subtrees = vec![GeneralSubtree::DnsName("outside.example".into())];
        root.name_constraints =
            Some(NameConstraints { permitted_subtrees: vec![], excluded_subtrees });
    };
    let root = Ca::self_signed(params("workloads", constrain), key()).unwrap();
    let (twin, other) = (ca("workloads"), ca("other"));
    let below = |adjust: fn(&mut _)| Ca::signed_by(params("below", adjust), key(), &root).unwrap();
    // The root's own key, in a certificate that lacks its constraints.
    let same_key = KeyPair::from_pem(&root.key().serialize_pem()).unwrap();
    let loosened = Ca::self_signed(params("workloads", |_| {}), same_key).unwrap();
    let shop = policy("b", &root, &[SHOP, HOST, "shop.outside.example"]);
    serve(&site, 1, json!({"shop": shop, "other": policy("a", &other, &["other.example"])}));

    let accepted = [
        issue(&site, &root, &[SHOP]),
        issue(&site, &root, &["unlisted.example", &HOST.to_uppercase()]),
        issue(&site, &root, &[SHOP, HOST]),
        issue(&site, &below(|_| {}), &[SHOP]),
    ];
    let beside_the_root = issue(&site, &twin, &[SHOP]);
    let chain = fs::read_to_string(&beside_the_root.cert_file).unwrap() + &root.pem();
    fs::write(&beside_the_root.cert_file, chain).unwrap();
    let flawed = |adjust: fn(&mut _)| issue_with(&site, &root, &[SHOP], adjust);
    let refused = [
        (
            "self-signed",
            site.node.pki.self_signed(key(), |it| it.subject_alt_names = vec![san(SHOP)]),
        ),
        ("by a CA of the same name", beside_the_root),
        ("by another CA of the bundle", issue(&site, &other, &[SHOP])),
        ("by a client", issue(&site, &below(|it| it.is_ca = IsCa::ExplicitNoCa), &[SHOP])),
        (
            "by a CA that has expired",
            issue(&site, &below(|it| it.not_after = date_time_ymd(2020, 1, 1)), &[SHOP]),
        ),
        ("outside the constraints", issue(&site, &loosened, &["shop.outside.example"])),
        ("a longer name", issue(&site, &root, &[&format!("{SHOP}/x"), &format!("x.{HOST}")])),
        ("a URI in capitals", issue(&site, &root, &[&SHOP.to_uppercase()])),
        ("a wildcard", issue(&site, &root, &["*.prod.example.org"])),
        ("a common name", issue_with(&site, &root, &[], |it| *it = params(HOST, |_| {}))),
        (
            "a URI as a DNS name",
            flawed(|it| it.subject_alt_names = vec![SanType::DnsName(SHOP.try_into().unwrap())]),
        ),
        (
            "a DNS name as a URI",
            flawed(|it| it.subject_alt_names = vec![SanType::URI(HOST.try_into().unwrap())]),
        ),
        ("expired", flawed(|it| it.not_after = date_time_ymd(2020, 1, 1))),
        ("not yet valid", flawed(|it| it.not_before = date_time_ymd(3000, 1, 1))),
        (
            "a server's",
            flawed(|it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]),
        ),
    ];
    accepted.iter().for_each(|client| assert_eq!(usable_by(&site, client), ["b"]));
    for (what, client) in &refused {
        assert_eq!(usable_by(&site, client), NOTHING, "{what}");
    }
    site.node.wait_for_line("a client's name does not count");

    // What `tls.ca` admits is not thereby the bundle's issuer.
    let own = fs::read_to_string(site.node.pki.ca_file()).unwrap();
    let file = site.node.path("all.crt");
    fs::write(&file, [own, root.pem(), twin.pem(), other.pem()].concat()).unwrap();
    site.node.stop().set("tls.auth", "on").set("tls.ca", file.to_str()).start();
    eventually("it serves", || usable_by(&site, &accepted[0]) == ["b"]);
    for (what, client) in &refused[1..3] {
        assert_eq!(usable_by(&site, client), NOTHING, "{what}");
    }
}

#[test]
fn an_open_connection_follows_the_bundle_and_a_certificate_has_one_policy() {
    let (site, root, next) = (unguarded(), ca("workloads"), ca("workloads"));
    let both = issue(&site, &root, &[SHOP, HOST]);
    let client = site.node.client(&both);
    let mut by_key = site.policies("a")["app"].take();
    by_key["identities"] = json!([both.identity]);
    let shop = || policy("b", &root, &[SHOP]);
    let steps = [
        (json!({}), &NOTHING[..]),
        (json!({"shop": shop()}), &["b"]),
        (json!({"shop": shop(), "host": policy("a", &root, &[HOST])}), &[]),
        (json!({"shop": shop(), "host": policy("a", &next, &[HOST])}), &["b"]),
        (json!({"shop": policy("b", &next, &[SHOP])}), &[]),
        (json!({"shop": shop(), "app": by_key}), &["a"]),
    ];
    for ((policies, expected), version) in steps.into_iter().zip(1..) {
        serve(&site, version, policies);
        assert_eq!(usable(&client), expected, "version {version}");
    }
    block(&site, SHOP);
    assert_eq!(usable(&client), NOTHING);
}

#[test]
fn new_keys_share_one_identity_and_a_block_cuts_off_a_key_or_the_name() {
    let (site, root) = (unguarded(), ca("workloads"));
    let mut limited = policy("b", &root, &[HOST]);
    limited["rate"] = json!({"requests": "2/d"});
    serve(&site, 1, json!({"shop": policy("b", &root, &[SHOP]), "limited": limited}));
    let fresh = |name| site.node.client(&issue(&site, &root, &[name]));
    assert_eq!([(); 3].map(|()| generate(&fresh(HOST), "b")), [200, 200, 429]);

    let keys = [(); 2].map(|()| issue(&site, &root, &[SHOP]));
    let clients = keys.each_ref().map(|key| site.node.client(key));
    clients[0].post("/v1/key/create/b", json!({})).is_error(400, "key already exists");
    let streams = clients.each_ref().map(|it| it.request(Method::GET, "/v1/log/audit").send());
    let [mut first, mut second] = streams.map(|it| it.unwrap().error_for_status().unwrap());
    let records = [0, 1].map(|n| {
        assert_eq!(usable(&clients[n]), ["b"]);
        site.audited(|record| record["client_key"] == *keys[n].identity)
    });
    assert_eq!(records[0]["identity"], records[1]["identity"]);
    assert_eq!([&records[1]["client_name"], &records[1]["label"]], [SHOP, SHOP]);
    let of_key = ["audit", "show", "--json", "--identity", &keys[1].identity];
    let shown = site.node.local(&of_key).succeeds();
    assert!(shown.contains(SHOP) && !shown.contains(&keys[0].identity), "{shown}");
    let access = ["audit", "access", "--json", "--key", "b", "--identity", &keys[1].identity];
    let access: Value = serde_json::from_str(&site.node.local(&access).succeeds()).unwrap();
    let could = access["could"].as_array().unwrap().iter().map(|grant| &grant["identity"]);
    assert!(could.eq([&records[1]["identity"]]), "{access}");

    // The replay sees that a key which is named by its hash leaves its name's policy.
    let by_key = json!({"identities": [keys[1].identity]});
    let policies = with(&site, json!({"shop": policy("b", &root, &[SHOP]), "by-key": by_key}));
    let mut review = site.fleet.command(&["bundle", "review", "--store", &site.fleet.store]);
    review.arg(site.fleet.build(&site.manifest(2), policies).file);
    let printed = review.arg("--audit").arg(site.node.path("state")).succeeds();
    assert_mentions(&printed, &["shop: allow /v1/log/audit → by-key: no rule allows it"]);

    let printed = block(&site, keys[0].cert_file.to_str().unwrap());
    assert_mentions(&printed, &[SHOP, "block the name"]);
    assert_eq!(clients.each_ref().map(usable), [vec![], vec!["b"]]);
    first.read_to_end(&mut Vec::new()).expect("the log stream ends");

    let printed = block(&site, SHOP);
    assert_mentions(&printed, &[records[0]["identity"].as_str().unwrap(), "policy shop"]);
    assert_eq!([usable(&clients[1]), usable(&fresh(SHOP))], [NOTHING; 2]);
    second.read_to_end(&mut Vec::new()).expect("the log stream ends");
}

#[test]
fn a_named_client_can_push_the_bundle_that_names_it_unless_its_key_is_blocked() {
    let (site, root) = (unguarded(), ca("workloads"));
    serve(&site, 1, json!({}));
    let mut pusher = policy("b", &root, &[SHOP]);
    pusher["allow"] = json!(["/v1/bundle/push"]);
    let bundle = site.fleet.signed(&site.manifest(2), with(&site, json!({"pusher": pusher})));
    let [blocked, forged, real] =
        [&root, &ca("workloads"), &root].map(|issuer| issue(&site, issuer, &[SHOP]));
    let force = ["identity", "block", "--force", &blocked.identity];
    site.node.cli_as(&site.operator, &force).succeeds();
    site.push(&blocked, &bundle).fails();
    site.push(&forged, &bundle).fails();
    site.push(&real, &bundle).succeeds();
    let change =
        site.audited(|it| it["policy_bundle_sha256"] == *bundle.digest && it["action"] == "bundle");
    let request = site.audited(|record| record["client_key"] == *real.identity);
    assert_eq!(change["identity"], request["identity"]);
    assert_eq!(change["client_key"], *real.identity);
}

/// A client's certificate, which can be replaced while it runs.
#[derive(Debug)]
struct Renewing(Mutex<Arc<CertifiedKey>>);

impl rustls::client::ResolvesClientCert for Renewing {
    fn resolve(&self, _: &[&[u8]], _: &[rustls::SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.0.lock().unwrap().clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// A request's body that arrives only after this time.
struct Late(SystemTime, &'static [u8]);

impl Read for Late {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        std::thread::sleep(self.0.duration_since(SystemTime::now()).unwrap_or_default());
        self.1.read(buffer)
    }
}

#[test]
fn a_name_ends_with_its_certificate_and_a_client_that_has_renewed_goes_on() {
    let (mut site, root) = (Site::configured(), ca("workloads"));
    // Each poll would have requests in progress judged afresh, whatever the date.
    site.node.set("tls.auth", "off").set("bundles.store", Value::Null).start();
    let policies = with(&site, json!({"shop": policy("b", &root, &[SHOP])}));
    site.push(&site.operator, &site.fleet.signed(&site.manifest(1), policies)).succeeds();
    eventually("it serves", || usable_by(&site, &issue(&site, &root, &[SHOP])) == ["b"]);
    let loaded = |own: &Credentials| {
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        Arc::new(CertifiedKey::from_der(own.chain(), own.key(), &provider).unwrap())
    };
    // A stall may outlast a certificate, so it tries longer ones. Both clients resume sessions.
    let served = [3, 10, 30].into_iter().find_map(|seconds| {
        let short = issue_with(&site, &root, &[SHOP], aged(3, seconds));
        let end = SystemTime::now() + Duration::from_secs(seconds + 1);
        let own = Arc::new(Renewing(loaded(&short).into()));
        let mut tls = site.node.pki.client_tls(None, &rustls::version::TLS13);
        tls.client_auth_cert_resolver = own.clone();
        let clients =
            [Client::new(&site.node.url(), tls, Protocol::Http2), site.node.client(&short)];
        clients
            .iter()
            .all(|client| status(client, UNIX_EPOCH) == Some(200))
            .then_some((clients, own, end))
    });
    let ([renewing, stuck], own, end) = served.unwrap();
    *own.0.lock().unwrap() = loaded(&issue(&site, &root, &[SHOP]));

    assert_ne!(status(&stuck, end), Some(200));
    eventually("the expired one is refused", || status(&stuck, end) == Some(403));
    eventually("the renewed one is served", || status(&renewing, end) == Some(200));
}

/// `None` if the connection was closed.
fn status(client: &Client, body_at: SystemTime) -> Option<u16> {
    let body = reqwest::blocking::Body::sized(Late(body_at, b"{}"), 2);
    client.try_send(Method::POST, "/v1/key/generate/b", body).ok().map(|reply| reply.status)
}

#[test]
fn status_and_a_metric_warn_of_known_clients_certificates_until_they_are_renewed() {
    const DAY: u64 = 86_400;
    let (mut site, root) = (Site::configured(), ca("workloads"));
    let old_root = Ca::self_signed(params("old", aged(3000 * DAY, 9 * DAY)), key()).unwrap();
    let (pki, file) = (site.node.pki.clone(), site.node.path("all.crt"));
    let idle = pki.self_signed(key(), aged(360 * DAY, 5 * DAY));
    let admitted = [pki.ca_file(), idle.cert_file].map(|path| fs::read_to_string(path).unwrap());
    fs::write(&file, admitted.concat() + &root.pem()).unwrap();
    site.node.set("tls.ca", file.to_str()).start();
    site.app = pki.issue(Pki::ed25519_key(), aged(345 * DAY, 20 * DAY));
    serve(&site, 1, json!({"shop": policy("b", &root, &[SHOP])}));
    let expiring = || site.metric("kesbox_client_certificates_expiring");
    let shown = || site.node.cli(&["status"]).succeeds();

    usable_by(&site, &pki.issue(key(), aged(360 * DAY, DAY)));
    let replace = |ages| usable_by(&site, &issue_with(&site, &root, &[SHOP], ages));
    assert_eq!(replace(aged(1800, 1800)), ["b"]);
    assert_eq!(expiring(), 0.0, "a stranger, and an hour's certificate at half its life");
    replace(aged(85 * DAY, 5 * DAY));
    assert_eq!(expiring(), 1.0);
    assert_mentions(&shown(), &["Expiring", SHOP]);
    replace(aged(0, 90 * DAY));
    assert_eq!(expiring(), 0.0);

    usable_by(&site, &site.app);
    assert_mentions(&shown(), &[&format!("the certificate of {}", site.app.identity)]);
    let same_key = KeyPair::from_pem(&fs::read_to_string(&site.app.key_file).unwrap()).unwrap();
    usable_by(&site, &pki.issue(same_key, aged(0, 365 * DAY)));
    assert_eq!(expiring(), 0.0);

    // Neither of these has ever connected.
    let policies =
        json!({"shop": policy("b", &old_root, &[SHOP]), "idle": {"identities": [idle.identity]}});
    serve(&site, 2, policies);
    assert_eq!(expiring(), 2.0);
    assert_mentions(&shown(), &["the bundle's issuer", &idle.identity]);

    let ended = Ca::self_signed(params("ended", aged(DAY, 0)), key()).unwrap();
    serve(&site, 3, json!({"shop": policy("b", &ended, &[SHOP])}));
    eventually("it is a fault", || site.node.cli(&["status"]).run().code == Some(1));
}

#[test]
fn the_review_says_whenever_a_cas_reach_grows() {
    let (site, root) = (Site::uninitialised(), ca("workloads"));
    let shop = |policy: Value| with(&site, json!({"shop": policy}));
    site.fleet.release(1, &site.node.root.identity, shop(policy("b", &root, &[SHOP])));
    let same_key = KeyPair::from_pem(&root.key().serialize_pem()).unwrap();
    let renewed = Ca::self_signed(params("workloads", aged(0, 1 << 30)), same_key).unwrap();
    let mut relabelled = policy("b", &root, &[SHOP]);
    relabelled["issued"][0]["label"] = json!("Shop");
    relabelled["issued"][0]["issuer"] =
        json!(format!("ours\r\n{}", root.pem().replace('\n', "\r\n")));
    for (policy, reached) in [
        (relabelled, None),
        (policy("b", &root, &[SHOP, HOST]), Some(HOST)),
        (policy("a", &root, &[SHOP]), Some(SHOP)),
        (policy("b", &renewed, &[SHOP]), Some(SHOP)),
        (policy("b", &ca("workloads"), &[SHOP]), Some(SHOP)),
    ] {
        let bundle = site.fleet.build(&site.manifest(2), shop(policy));
        let mut review = site.fleet.command(&["bundle", "review", "--store", &site.fleet.store]);
        let printed = review.arg(&bundle.file).succeeds();
        let risk = printed.lines().find(|line| line.contains("Trusts a CA"));
        assert_eq!(risk.is_some(), reached.is_some(), "{printed}");
        if let Some((risk, name)) = risk.zip(reached) {
            assert_mentions(risk, &["Whoever runs the CA \"CN=workloads\"", name, "policy shop"]);
        }
    }
}

#[test]
fn the_review_says_when_a_name_may_let_in_someone_who_was_kept_out() {
    let (site, root) = (Site::uninitialised(), ca("workloads"));
    let (shop, host) = (policy("b", &root, &[SHOP]), policy("a", &root, &[HOST]));
    let both = with(&site, json!({"shop": shop, "host": host}));
    site.fleet.release(1, &site.node.root.identity, both.clone());
    let review = |manifest: &Value, policies| {
        let mut review = site.fleet.command(&["bundle", "review", "--store", &site.fleet.store]);
        review.arg(&site.fleet.build(manifest, policies).file).succeeds()
    };
    let (fallback, forgotten, mut manifest) =
        ("has a name (shop)", "gets in again", site.manifest(2));
    let same = review(&manifest, both.clone());
    assert!(!same.contains("has a name") && !same.contains(forgotten), "{same}");
    assert_mentions(&review(&manifest, with(&site, json!({"shop": shop}))), &[fallback]);
    manifest["resumes"] = json!("0f".repeat(16));
    assert_mentions(&review(&manifest, both), &["second look", forgotten, SHOP]);
}

#[test]
fn a_wrong_entry_is_refused_with_its_place_and_no_secret() {
    let (site, root) = (Site::uninitialised(), ca("workloads"));
    let sources = site.fleet.path("sources");
    fs::create_dir_all(sources.join("policies")).unwrap();
    fs::write(sources.join("manifest.yaml"), site.manifest(1).to_string()).unwrap();
    fs::write(sources.join("policies/host.yaml"), policy("a", &root, &[HOST]).to_string()).unwrap();
    let (pem, leaf) = (root.pem(), fs::read_to_string(&site.app.cert_file).unwrap());
    for (name, issuer, reason) in [
        ("*.example.org", &*pem, "no wildcards"),
        ("spiffe://example.org/*", &pem, "no wildcards"),
        ("URI:spiffe://example.org/a", &pem, "neither a URI"),
        ("192.0.2.1", &pem, "neither a URI"),
        ("sh\u{43e}p.example", &pem, "neither a URI"),
        (SHOP, &site.app.identity, "one certificate in PEM"),
        (SHOP, &(root.pem() + &root.key().serialize_pem()), "one certificate in PEM"),
        (SHOP, &(root.pem() + &ca("more").pem()), "one certificate in PEM"),
        (SHOP, &leaf, "not marked as a CA"),
        (&HOST.to_uppercase(), &pem, "also in policy \"host\""),
    ] {
        let policy = json!({"issued": [{"name": name, "issuer": issuer}]});
        fs::write(sources.join("policies/shop.yaml"), policy.to_string()).unwrap();
        let error = kesbox().args(["bundle", "build"]).arg(&sources).fails();
        assert_mentions(&error, &["shop.yaml", reason]);
        assert!(!error.contains("BEGIN"), "{error}");
    }
}

#[test]
fn the_first_release_refuses_such_a_bundle() {
    let mut site = Site::uninitialised();
    site.node.use_first_release(true).init().start();
    serve(&site, 1, json!({}));
    let policies = with(&site, json!({"shop": policy("b", &ca("workloads"), &[SHOP])}));
    let bundle = site.fleet.signed(&site.manifest(2), policies);
    assert_mentions(&site.push(&site.operator, &bundle).fails(), &["unknown field `issued`"]);
    site.node.use_first_release(false).restart();
    eventually("it serves", || usable_by(&site, &site.app) == ["a"]);
    assert_mentions(&site.push(&site.operator, &bundle).fails(), &["`issued`", "store upgrade"]);
}
