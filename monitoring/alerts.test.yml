# For `promtool test rules`: the rules that are more than a comparison.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'kesbox_bundle_info{instance="a", fleet="prod", digest="1"}', values: 1x10}
      - {series: 'kesbox_bundle_info{instance="b", fleet="prod", digest="2"}', values: 1x10}
      - {series: 'kesbox_bundle_info{instance="c", fleet="test", digest="3"}', values: 1x10}
      - {series: 'kesbox_bundle_info{instance="d", fleet="test", digest="3"}', values: 1x10}
      - {series: 'kesbox_audit_oldest_timestamp_seconds{instance="a"}', values: 0x10}
      - {series: 'kesbox_audit_oldest_timestamp_seconds{instance="new"}', values: 0x10}
      - {series: 'kesbox_audit_pruned_bytes_total{instance="a"}', values: 0+100x10}
      - {series: 'kesbox_audit_pruned_bytes_total{instance="new"}', values: 0x10}
      - {series: 'kesbox_audit_syslog_lag_seconds{instance="a"}', values: 0+60x10}
      - {series: 'kesbox_audit_syslog_lag_seconds{instance="b"}', values: 3x10}
    alert_rule_test:
      - eval_time: 8m
        alertname: KesboxAuditSyslogBehind
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "The syslog receiver lacks audit records of a that are over five minutes old. Run kesbox status."}
      - {eval_time: 2m, alertname: KesboxBundlesDiffer, exp_alerts: []}
      - eval_time: 8m
        alertname: KesboxBundlesDiffer
        exp_alerts:
          - exp_labels: {fleet: prod, severity: warning}
            exp_annotations: {summary: The nodes of fleet prod serve different bundles.}
      - eval_time: 8m
        alertname: KesboxAuditRetentionShort
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "a prunes requests less than a week old. Export, or raise audit.budget."}
  - interval: 5s
    input_series:
      - {series: 'kesbox_fault{instance="a", fault="store_full"}', values: 0 1x20}
      - {series: 'kesbox_fault{instance="a", fault="store_hung"}', values: 0x21}
    alert_rule_test:
      - {eval_time: 1m, alertname: KesboxStoreHung, exp_alerts: []}
      - eval_time: 1m
        alertname: KesboxStoreFull
        exp_alerts:
          - exp_labels: {instance: a, fault: store_full, severity: critical}
            exp_annotations: {summary: "The key store of a is full, so no key can be made and nobody blocked."}
  - interval: 1m
    input_series:
      - {series: 'kesbox_keys_overdue{instance="a"}', values: 0 2x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: KesboxKeyRotationOverdue, exp_alerts: []}
      - eval_time: 18m
        alertname: KesboxKeyRotationOverdue
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "Keys have missed their scheduled rotation. Run kesbox status."}
  - interval: 1m
    input_series:
      - {series: 'kesbox_versions_missing_a_copy{instance="a"}', values: 0 3x10}
      - {series: 'kesbox_fault{instance="a", fault="copies_missing"}', values: 0 1x10}
    alert_rule_test:
      - {eval_time: 3m, alertname: KesboxCopiesMissing, exp_alerts: []}
      - eval_time: 8m
        alertname: KesboxCopiesMissing
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations: {summary: "3 key versions lack a copy under one of the HSMs of a."}
