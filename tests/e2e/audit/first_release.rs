//! Logs that release a32eb5d wrote, and logs that it takes over again.

use kesbox_harness::{assert_mentions, kesbox, repository};

use super::access::assert_tells_the_story;
use super::*;

/// The samples are what that release's own binary logged of the story in `access.rs`.
#[test]
fn the_first_releases_logs_verify_and_answer() {
    let audit = |args: &[&str]| {
        let samples = repository().join("tests/e2e/audit/first-release");
        kesbox().current_dir(samples).arg("audit").args(args).succeeds()
    };
    for log in ["one", "two.zst"] {
        assert_mentions(&audit(&["verify", "--public-key", "audit.pem", log]), &["is intact"]);
    }
    assert_tells_the_story(
        &json_lines(&audit(&["access", "--json", "--key", "cards", "one", "two.zst"]))[0],
    );
    let sorted =
        |text: String| std::collections::BTreeSet::from_iter(text.lines().map(str::to_owned));
    assert_eq!(
        sorted(audit(&["follow", "--once", "one"])),
        sorted(audit(&["show", "--json", "one"]))
    );
}

#[test]
fn the_first_release_goes_on_with_a_log_that_this_one_has_written_and_pruned() {
    let (mut node, app) = node_with_app();
    node.set("audit.budget", "1MiB").use_first_release(true).init().start();
    let generate = |node: &Node| drop(node.client(&app).generate("app-1", b""));
    node.client(&app).create_key("app-1");
    generate(&node);

    generate(node.use_first_release(false).restart());
    flood(&node, &node.root, 200_000);
    generate(&node);
    node.local(&["audit", "export", "-o", "trial.zst"]).succeeds();
    assert_mentions(&node.local(&["audit", "archive", "trial.zst"]).fails(), &["store upgrade"]);

    generate(node.use_first_release(true).restart());
    assert_eq!(verify(node.stop()), 0);
    assert_eq!(requests_in(&show(&node, &["--identity", &app.identity])), 5);
    node.local(&["audit", "export", "-o", "fallen-back.zst"]).succeeds();
    node.local(&["audit", "verify", "trial.zst", "fallen-back.zst"]).succeeds();

    node.use_first_release(false).local(&["store", "upgrade"]).succeeds();
    generate(node.start());
    assert_eq!(verify(node.stop()), 0);
    for (path, requests) in [("state", 5), ("fallen-back.zst", 4)] {
        assert_eq!(access(&node, &["--key", "app-1", path])["did"][0]["requests"], requests);
    }
}
