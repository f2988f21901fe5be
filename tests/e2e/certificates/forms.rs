//! Files in the forms that tools write are read, or the message says how to convert them.

use kesbox_harness::{Credentials, Node, Run, kesbox};

use super::{OpenSsl, P256};

const PASSWORD: &str = "MINIO_KMS_KES_KEY_PASSWORD";

#[test]
fn every_form_of_a_key_has_the_same_identity() {
    let openssl = OpenSsl::new();
    let of = |password| {
        let mut command = kesbox();
        command.args(["identity", "of"]).arg(openssl.path("form")).env(PASSWORD, password);
        command
    };
    let for_all = [
        "pkey -in k.key -outform DER",
        "pkey -in k.key -pubout",
        "pkey -in k.key -pubout -outform DER",
        "req -in k.csr",
        "req -in k.csr -outform DER",
        "x509 -in k.crt -outform DER",
        "pkcs8 -topk8 -in k.key -passout pass:right -v2 des3",
        "pkcs8 -topk8 -in k.key -passout pass:right -v1 PBE-SHA1-3DES",
        "pkcs8 -topk8 -in k.key -passout pass:right -v2 aes256 -v2prf hmacWithSHA1",
        "pkcs8 -topk8 -in k.key -passout pass:right -v2 aes128 -v2prf hmacWithSHA512",
        "pkcs8 -topk8 -in k.key -passout pass:right -outform DER",
    ];
    let traditional = "pkey -in k.key -traditional -passout pass:right -des3";
    for (kind, more) in [
        ("ED25519", &[][..]),
        (P256, &[traditional]),
        ("RSA", &[traditional, "rsa -in k.key -RSAPublicKey_out"]),
    ] {
        openssl.request("k", kind, "/CN=k");
        openssl.sign("k", "k", "", "");
        let identity = openssl.credentials("k").identity;
        for form in for_all.iter().chain(more) {
            openssl.run(&format!("{form} -out form"));
            assert_eq!(of("right").succeeds(), identity, "{kind}: {form}");
            if form.contains("-passout") {
                assert!(of("wrong").fails().contains("password is wrong"), "{kind}: {form}");
            }
        }
    }
}

#[test]
fn a_server_and_a_client_read_der_and_name_the_forms_that_they_cannot_read() {
    let (openssl, mut node) = (OpenSsl::new(), Node::configured());
    let own = openssl.self_signed("own");
    openssl.run("x509 -in own.crt -outform DER -out cert");
    openssl.run("pkey -in own.key -outform DER -out key");
    let own = Credentials { cert_file: openssl.path("cert"), key_file: openssl.path("key"), ..own };
    for (setting, file) in [("cert", "cert"), ("ca", "cert"), ("key", "key")] {
        node.set(&format!("tls.{setting}"), openssl.path(file).to_str());
    }
    node.set("admin.identity", &*own.identity).init().start();
    let list = || {
        let mut command = node.cli_as(&own, &["key", "ls"]);
        command.env("KESBOX_CA", openssl.path("own.crt"));
        command
    };
    list().succeeds();

    for (form, advice) in [
        ("pkcs12 -export -in own.crt -inkey own.key -passout pass:", "openssl pkcs12"),
        ("crl2pkcs7 -nocrl -certfile own.crt", "openssl pkcs7 -in FILE"),
        ("crl2pkcs7 -nocrl -certfile own.crt -outform DER", "openssl pkcs7 -inform DER"),
        ("x509 -in own.crt -trustout", "openssl x509"),
        ("req -in own.csr", "it is a request"),
        ("base64 -in own.crt", "base64 -d"),
    ] {
        openssl.run(&format!("{form} -out cert"));
        let error = list().fails();
        assert!(error.contains(advice), "{form}: {error}");
    }
}
