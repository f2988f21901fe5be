# Prometheus alert rules for nodes scraped at /v1/node/metrics under the job name "kesbox".
groups:
  - name: kesbox
    rules:
      - alert: KesboxDown
        expr: up{job="kesbox"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      - alert: KesboxHsmDown
        expr: kesbox_hsm_up == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has no HSM; cached keys last until their lease ends."}
      - alert: KesboxHsmMissing
        expr: kesbox_fault{fault="hsm_missing"} == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} serves without one of its HSMs. Run kesbox status."}
      - alert: KesboxCopiesMissing
        expr: kesbox_versions_missing_a_copy > 0 and on (job, instance) kesbox_fault{fault="copies_missing"} == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} key versions lack a copy under one of the HSMs of {{ $labels.instance }}."}
      - alert: KesboxStoreDown
        expr: kesbox_store_up == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has no key store; cached keys last until their lease ends."}
      - alert: KesboxStoreWentBack
        expr: kesbox_store_went_back == 1
        labels: {severity: critical}
        annotations: {summary: "The store is older than {{ $labels.instance }} has seen. Run kesbox store check."}
      - alert: KesboxKeysUnreadable
        expr: kesbox_fault{fault="keys_unreadable"} == 1
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has found keys that it cannot load. Run kesbox store check."}
      - alert: KesboxStoreHung
        expr: kesbox_fault{fault="store_hung"} == 1
        labels: {severity: critical}
        annotations: {summary: "The key store of {{ $labels.instance }} does not answer in time."}
      - alert: KesboxStoreFull
        expr: kesbox_fault{fault="store_full"} == 1
        labels: {severity: critical}
        annotations: {summary: "The key store of {{ $labels.instance }} is full, so no key can be made and nobody blocked."}
      - alert: KesboxStoreReadOnly
        expr: kesbox_fault{fault="store_read_only"} == 1
        labels: {severity: critical}
        annotations: {summary: "The key store of {{ $labels.instance }} is read-only, so no key can be made and nobody blocked."}
      - alert: KesboxStoreUnwritable
        expr: kesbox_fault{fault="store_unwritable"} == 1
        labels: {severity: critical}
        annotations: {summary: "Writes to the key store of {{ $labels.instance }} fail. Run kesbox status."}
      - alert: KesboxMemoryUnwritable
        expr: kesbox_fault{fault="memory_unwritable"} == 1
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot write its memory of the store, and refuses names that it does not know."}
      - alert: KesboxDiskNearlyFull
        expr: kesbox_fault{fault="disk_nearly_full"} == 1
        labels: {severity: warning}
        annotations: {summary: "A disk of {{ $labels.instance }} is nearly full."}
      - alert: KesboxNoRoomForChanges
        expr: kesbox_fault{fault="no_room_for_changes"} == 1
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} refuses changes to keys until its state folder has more room."}
      - alert: KesboxMoveUnfinished
        expr: kesbox_fault{fault="moving_from_kes"} == 1
        for: 1d
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} creates and rotates no key until kesbox migrate --finish is run."}
      - alert: KesboxCopyFailing
        expr: kesbox_fault{fault="copy_failing"} == 1
        labels: {severity: critical}
        annotations: {summary: "The continuous copy fails on {{ $labels.instance }}, which may stop creates and rotations. Run kesbox status."}
      - alert: KesboxCopyRepaired
        expr: increase(kesbox_copy_repairs_total[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} found files of the continuous copy damaged or missing, and wrote them again."}
      - alert: KesboxNoValidPolicy
        expr: kesbox_policy_valid == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has no valid policies and refuses everything."}
      - alert: KesboxAuditUnwritable
        expr: kesbox_audit_writable == 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot write its audit log and refuses requests."}
      - alert: KesboxFailingRequests
        expr: sum by (job, instance) (rate(kesbox_requests_total{code=~"5..", route=~"/v1/key/.*"}[5m])) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} answers key requests with server errors."}
      - alert: KesboxBundleFault
        expr: kesbox_bundle_fault == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} takes no changes from its {{ $labels.source }}."}
      - alert: KesboxBundlesDiffer
        expr: count by (fleet) (count by (fleet, digest) (kesbox_bundle_info)) > 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The nodes of fleet {{ $labels.fleet }} serve different bundles."}
      - alert: KesboxTrustChanged
        expr: increase(kesbox_trust_changes_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The trust file of {{ $labels.instance }} changed. Confirm that this was planned."}
      - alert: KesboxManyRefusals
        expr: rate(kesbox_refusals_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} refuses many requests. Run kesbox audit show --status 403."}
      - alert: KesboxKeyRotationOverdue
        expr: kesbox_keys_overdue > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Keys have missed their scheduled rotation. Run kesbox status."}
      - alert: KesboxStoreKeyHalfReplaced
        expr: kesbox_store_accepts_earlier_key == 1
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "The store's earlier key still counts. Run kesbox store upgrade."}
      - alert: KesboxKeysInNoBackup
        expr: kesbox_versions_in_no_backup > 0
        for: 24h
        labels: {severity: warning}
        annotations: {summary: "Key versions have been in no backup for a day. Run kesbox backup."}
      - alert: KesboxAuditRetentionShort
        expr: time() - kesbox_audit_oldest_timestamp_seconds < 7 * 86400 and increase(kesbox_audit_pruned_bytes_total[1d]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} prunes requests less than a week old. Export, or raise audit.budget."}
      - alert: KesboxAuditNotPruned
        expr: kesbox_audit_pruning_ok == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot prune its audit log, which will fill the disk. Run kesbox status."}
      - alert: KesboxAuditSyslogBehind
        expr: kesbox_audit_syslog_lag_seconds > 300
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The syslog receiver lacks audit records of {{ $labels.instance }} that are over five minutes old. Run kesbox status."}
      - alert: KesboxAuditUnsigned
        expr: kesbox_audit_checkpoint_ok == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The HSM is not signing the audit log of {{ $labels.instance }}."}
      - alert: KesboxCertificateExpiring
        expr: kesbox_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} expires within three weeks."}
      - alert: KesboxClientCertificateExpiring
        expr: kesbox_client_certificates_expiring > 0
        labels: {severity: warning}
        annotations: {summary: "The certificate of a client of {{ $labels.instance }} is near its end. Run kesbox status."}
      - alert: KesboxReloadFailed
        expr: kesbox_config_current == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} runs on old settings and might not start again."}
