//! Which chains are trusted, by the server and by the clients, next to `openssl verify`.

use kesbox::tls::client::Trust;
use kesbox_harness::{Credentials, Etcd, Node, Pki, Run};
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::UnixTime;

use super::{CA, EXPIRED, OpenSsl, P256};

const POLICY: &str = "certificatePolicies=critical,1.3.6.1.4.1.32473.1";

/// Extensions beside those of a CA, and flags.
const MIDDLES: [(&str, &str); 13] = [
    ("", ""),
    ("", EXPIRED),
    ("", "-sha1"),
    ("extendedKeyUsage=serverAuth", ""),
    ("1.3.6.1.4.1.32473.9=critical,ASN1:NULL", ""),
    (
        "certificatePolicies=1.3.6.1.4.1.32473.1\npolicyConstraints=critical,requireExplicitPolicy:0",
        "",
    ),
    ("nameConstraints=critical,permitted;email:example.test", ""),
    ("nameConstraints=critical,permitted;DNS:example.test", ""),
    ("nameConstraints=critical,excluded;DNS:example.test", ""),
    ("nameConstraints=critical,permitted;IP:127.0.0.0/255.0.0.0", ""),
    ("nameConstraints=critical,permitted;URI:.example.test", ""),
    ("nameConstraints=critical,permitted;dirName:dn\n[dn]\nO=Ours", ""),
    ("nameConstraints=critical,excluded;dirName:dn\n[dn]\nO=Ours", ""),
];

/// The first name, where there is one, is what a client connects to.
const LEAVES: [(&str, &str); 6] = [
    ("", ""),
    ("DNS:a.example.test,IP:127.0.0.1,email:a@example.test,URI:spiffe://a.example.test/x", POLICY),
    ("DNS:a.other.test,IP:127.0.0.1", "extendedKeyUsage=clientAuth"),
    ("IP:192.0.2.1", "extendedKeyUsage=serverAuth,clientAuth"),
    ("IP:127.0.0.1,email:a@other.test", ""),
    ("IP:127.0.0.1,URI:spiffe://a.other.test/x", ""),
];

struct Site {
    node: Node,
    openssl: OpenSsl,
    leaf: Credentials,
}

impl Site {
    /// `prepare` makes `ca.pem`, which the node trusts. The holder of `leaf.key` has a policy.
    fn start(prepare: impl FnOnce(&OpenSsl)) -> Self {
        let (openssl, mut node) = (OpenSsl::new(), Node::configured());
        openssl.request("leaf", P256, "/O=Ours/CN=app");
        prepare(&openssl);
        let leaf =
            Credentials { cert_file: openssl.path("chain.pem"), ..openssl.credentials("leaf") };
        node.set("tls.ca", openssl.path("ca.pem").to_str()).policy(
            "app",
            &["/v1/status"],
            &[],
            &[&leaf],
        );
        node.init().start();
        Self { node, openssl, leaf }
    }

    fn serves(&self, chain: &[&str]) -> bool {
        self.openssl.join(chain, "chain.pem");
        self.node.cli_as(&self.leaf, &["identity", "info"]).output().unwrap().status.success()
    }
}

fn root(openssl: &OpenSsl, name: &str, kind: &str, extensions: &str, flags: &str) {
    openssl.request(name, kind, "/CN=root");
    openssl.sign(name, name, extensions, flags);
}

#[test]
fn a_matrix_of_chains_gets_the_verdicts_of_openssl() {
    let site = Site::start(|openssl| {
        root(openssl, "root", P256, CA, "");
        openssl.join(&["root.crt"], "ca.pem");
    });
    let (openssl, mut verdicts) = (&site.openssl, Vec::new());
    let trust = Trust::authorities(Some(&openssl.path("ca.pem"))).unwrap();
    let expected = |purpose| {
        let flags =
            "-auth_level 2 -policy_check -policy anyPolicy -trusted ca.pem -untrusted middle.crt";
        let mut verify = openssl.command(&format!("verify {flags} -purpose {purpose} leaf.crt"));
        verify.output().unwrap().status.success()
    };
    openssl.request("middle", P256, "/CN=middle");
    let middles = MIDDLES.map(|(extensions, flags)| (format!("{CA}{extensions}"), flags));
    let no_cas = ["", "basicConstraints=CA:FALSE"].map(|extensions| (extensions.into(), ""));
    for (middle, flags) in middles.into_iter().chain(no_cas) {
        openssl.sign("middle", "root", &middle, flags);
        for (names, others) in LEAVES {
            let leaf = if names.is_empty() {
                "".into()
            } else {
                format!("subjectAltName={names}\n{others}")
            };
            openssl.sign("leaf", "middle", &leaf, "");
            let is_served = site.serves(&["leaf.crt", "middle.crt"]);
            assert_eq!(is_served, expected("sslclient"), "{middle} {flags}\n{leaf}");
            verdicts.push(is_served);

            let Some((_, name)) = names.split(',').next().unwrap().split_once(':') else {
                continue;
            };
            let chain = site.leaf.chain();
            let is_accepted = |name: &str| {
                let name = name.to_owned().try_into().unwrap();
                trust
                    .verify_server_cert(&chain[0], &chain[1..], &name, &[], UnixTime::now())
                    .is_ok()
            };
            assert_eq!(is_accepted(name), expected("sslserver"), "{middle} {flags}\n{leaf}");
            assert!(
                !is_accepted("b.example.test") && !is_accepted("192.0.2.2") && !is_accepted("app")
            );
        }
    }
    let served = verdicts.iter().filter(|&&is_served| is_served).count();
    assert!(served > 30 && verdicts.len() - served > 30, "{served} of {}", verdicts.len());
}

#[test]
fn only_a_ca_that_is_in_date_vouches_for_others() {
    let rsa = |bits| format!("RSA -pkeyopt rsa_keygen_bits:{bits}");
    // They all have one name, as a CA and its renewals do.
    let roots = [
        ("expired", P256, CA, EXPIRED, false),
        ("no-ca", P256, "basicConstraints=CA:FALSE", "", false),
        ("no-signer", P256, "basicConstraints=CA:TRUE\nkeyUsage=digitalSignature", "", false),
        ("weak", &rsa(1024), CA, "", false),
        ("current", P256, CA, "", true),
        ("edwards", "ED25519", CA, "", true),
        ("old-hash", &rsa(2048), CA, "-sha1", true),
    ];
    let site = Site::start(|openssl| {
        roots.iter().for_each(|(name, kind, extensions, flags, _)| {
            root(openssl, name, kind, extensions, flags)
        });
        let files = roots.map(|(name, ..)| format!("{name}.crt"));
        openssl.join(&files.each_ref().map(String::as_str), "ca.pem");
        root(openssl, "foreign", P256, CA, "");
    });
    for (name, .., is_trusted) in roots {
        site.openssl.sign("leaf", name, "", "");
        assert_eq!(site.serves(&["leaf.crt"]), is_trusted, "{name}");
    }
    // `openssl verify` refuses the first, and KES serves it.
    for (issuer, extensions, flags, is_served) in [
        ("current", "extendedKeyUsage=anyExtendedKeyUsage", "", true),
        ("old-hash", "", "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest", true),
        ("old-hash", "", "-md5", false),
        ("foreign", "", "", false),
    ] {
        site.openssl.sign("leaf", issuer, extensions, flags);
        let chain = ["leaf.crt", &format!("{issuer}.crt")];
        assert_eq!(site.serves(&chain), is_served, "{issuer} {extensions} {flags}");
    }
}

#[test]
fn a_refusal_is_logged_with_who_it_was_and_what_decides() {
    let node = Node::running();
    let outsider = OpenSsl::new();
    let outsider = outsider.self_signed("outsider");
    node.cli_as(&outsider, &["identity", "info"]).fails();
    let line = node.wait_for_line("issued by [CN=outsider]");
    assert!(line.contains(&outsider.identity) && line.contains("tls.auth"), "{line}");
}

#[test]
fn the_servers_own_certificate_may_have_a_critical_policy_and_not_a_weak_key() {
    let (openssl, mut node) = (OpenSsl::new(), Node::configured());
    node.set("tls.key", openssl.path("own.key").to_str());
    node.set("tls.cert", openssl.path("own.crt").to_str());
    let extensions = format!("subjectAltName=IP:127.0.0.1\n{POLICY}");
    root(&openssl, "own", P256, &extensions, "");
    node.init().start().cli(&["key", "ls"]).env("KESBOX_CA", openssl.path("own.crt")).succeeds();

    root(&openssl, "own", "RSA -pkeyopt rsa_keygen_bits:1024", &extensions, "");
    assert!(node.stop().local(&["server"]).fails().contains("a 1024-bit RSA key"));
}

#[test]
fn etcd_may_present_the_very_certificate_that_is_trusted() {
    let (etcd, mut node) = (Etcd::with(Pki::self_serving(), 1), Node::configured());
    etcd.attach(&mut node).init();
    let other = Pki::create();
    let error = node
        .set("keystore.etcd.tls.ca", other.ca_file().to_str())
        .local(&["store", "check"])
        .fails();
    assert!(error.contains("no trusted CA has signed it"), "{error}");
}

/// OpenSSL 3.0 made these with `x509 -req` and no extensions. Later releases make version 3.
#[test]
fn version_1_is_served_and_presented() {
    let site = Site::start(|openssl| {
        for (name, content) in [
            ("ca.pem", include_str!("version-1/ca.crt")),
            ("leaf.crt", include_str!("version-1/app.crt")),
            ("leaf.key", include_str!("version-1/test-only.key")),
        ] {
            std::fs::write(openssl.path(name), content).unwrap();
        }
    });
    assert!(site.serves(&["leaf.crt"]));
}

#[test]
fn doctor_names_an_authority_that_can_vouch_for_no_client() {
    let (openssl, mut node) = (OpenSsl::new(), Node::configured());
    node.init().set("tls.ca", openssl.path("ca.crt").to_str());
    openssl.request("ca", P256, "/CN=ours");
    for (extensions, expected) in [
        (CA, None),
        ("basicConstraints=CA:FALSE", Some("not marked as a CA")),
        ("basicConstraints=CA:TRUE\nkeyUsage=digitalSignature", Some("not marked as a CA")),
        ("basicConstraints=CA:TRUE\nextendedKeyUsage=serverAuth", Some("clientAuth")),
    ] {
        openssl.sign("ca", "ca", extensions, "-days 100");
        let said = node.local(&["doctor"]).run().stdout;
        let warning = said.lines().find(|line| line.contains("tls.ca:"));
        assert_eq!(warning.is_some(), expected.is_some(), "{extensions}: {said}");
        assert!(warning.zip(expected).is_none_or(|(line, words)| line.contains(words)), "{said}");
    }
}
