# promtool test rules grafana/rule-tests/ars.yml
# Each test has a series that must fire, beside ones that must not.
rule_files:
  - ../rules/ars.yml

evaluation_interval: 1m

tests:
  - name: a dead server fires, and a restart or another job does not
    interval: 1m
    input_series:
      - series: 'up{job="ars", instance="one"}'
        values: "0x5"
      - series: 'up{job="ars", instance="restarted"}'
        values: "1 1 1 0 1 1"
      - series: 'up{job="other", instance="other"}'
        values: "0x5"
    alert_rule_test:
      - { alertname: ArsDown, eval_time: 1m, exp_alerts: [] }
      - alertname: ArsDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: one, job: ars }
            exp_annotations:
              summary: "one does not answer."
              runbook_url: docs/ars-operations.md#arsdown

  - name: an unreadable database fires, and one that is slow to open does not
    interval: 1m
    input_series:
      - series: 'ars_account_up{instance="one", account="broken"}'
        values: "0x9"
      - series: 'ars_account_up{instance="one", account="slow"}'
        values: "0 0 1x7"
    alert_rule_test:
      - { alertname: ArsAccountDown, eval_time: 4m, exp_alerts: [] }
      - alertname: ArsAccountDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, instance: one, account: broken }
            exp_annotations:
              summary: "The database of broken on one cannot be read."
              runbook_url: docs/ars-operations.md#arsaccountdown

  - name: a fenced account fires
    interval: 1m
    input_series:
      - series: 'ars_fenced{instance="one", account="stale"}'
        values: "1x5"
      - series: 'ars_fenced{instance="one", account="owner"}'
        values: "0x5"
    alert_rule_test:
      - { alertname: ArsFenced, eval_time: 0m, exp_alerts: [] }
      - alertname: ArsFenced
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, instance: one, account: stale }
            exp_annotations:
              summary: "stale on one takes no writes: another store owns its objects."
              runbook_url: docs/ars-operations.md#arsfenced

  - name: a shut or all but full account fires, and a brief refusal or a fenced account does not
    interval: 1m
    input_series:
      - series: 'ars_admission_open{instance="one", account="shut"}'
        values: "0x9"
      - series: 'ars_mirror_quota_utilization{instance="one", account="brimming"}'
        values: "0.999x9"
      - series: 'ars_admission_open{instance="one", account="brief"}'
        values: "1 1 1 0 0 1x4"
      - series: 'ars_admission_open{instance="one", account="stale"}'
        values: "0x9"
      - series: 'ars_fenced{instance="one", account="stale"}'
        values: "1x9"
    alert_rule_test:
      - { alertname: ArsRefusing, eval_time: 2m, exp_alerts: [] }
      - alertname: ArsRefusing
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: one, account: shut }
            exp_annotations:
              summary: "shut on one is refusing writes."
              runbook_url: docs/ars-operations.md#arsrefusing
          - exp_labels: { severity: critical, instance: one, account: brimming }
            exp_annotations:
              summary: "brimming on one is refusing writes."
              runbook_url: docs/ars-operations.md#arsrefusing

  - name: a growing lag fires, and a steady one or a fenced account does not
    interval: 1m
    input_series:
      - series: 'ars_mirror_lag_seconds{instance="one", account="behind"}'
        values: "0+60x12"
      - series: 'ars_mirror_lag_seconds{instance="one", account="busy"}'
        values: "5x12"
      - series: 'ars_mirror_lag_seconds{instance="one", account="stale"}'
        values: "0+60x12"
      - series: 'ars_fenced{instance="one", account="stale"}'
        values: "1x12"
    alert_rule_test:
      - { alertname: ArsMirrorLagging, eval_time: 7m, exp_alerts: [] }
      - alertname: ArsMirrorLagging
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: critical, instance: one, account: behind }
            exp_annotations:
              summary: "behind on one has changes over 5 minutes old that are not mirrored."
              runbook_url: docs/ars-operations.md#arsmirrorlagging

  - name: a half-full quota fires, and a burst does not
    interval: 1m
    input_series:
      - series: 'ars_mirror_quota_utilization{instance="one", account="filling"}'
        values: "0.6x9"
      - series: 'ars_mirror_quota_utilization{instance="one", account="burst"}'
        values: "0 0 0 0 0.9 0.9 0.9 0x2"
    alert_rule_test:
      - { alertname: ArsQuotaFilling, eval_time: 4m, exp_alerts: [] }
      - alertname: ArsQuotaFilling
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: one, account: filling }
            exp_annotations:
              summary: "Unmirrored changes of filling on one take over half of their quota."
              runbook_url: docs/ars-operations.md#arsquotafilling

  - name: failing or hanging passes fire, and a resting, new or fenced account does not
    interval: 1m
    input_series:
      - series: 'ars_alarm_failing{instance="one", account="failing"}'
        values: "0x60 1x29"
      - series: 'ars_last_alarm_success_timestamp_seconds{instance="one", account="hung"}'
        values: "1x90"
      - series: 'ars_last_alarm_success_timestamp_seconds{instance="one", account="resting"}'
        values: "0x15 1+60x75"
      - series: 'ars_last_alarm_success_timestamp_seconds{instance="one", account="new"}'
        values: "0x90"
      - series: 'ars_alarm_failing{instance="one", account="stale"}'
        values: "1x90"
      - series: 'ars_fenced{instance="one", account="stale"}'
        values: "1x90"
    alert_rule_test:
      - { alertname: ArsAlarmFailing, eval_time: 70m, exp_alerts: [] }
      - alertname: ArsAlarmFailing
        eval_time: 80m
        exp_alerts:
          - exp_labels: { severity: warning, instance: one, account: failing }
            exp_annotations:
              summary: "The alarm of failing on one does not finish its passes."
              runbook_url: docs/ars-operations.md#arsalarmfailing
          - exp_labels: { severity: warning, instance: one, account: hung }
            exp_annotations:
              summary: "The alarm of hung on one does not finish its passes."
              runbook_url: docs/ars-operations.md#arsalarmfailing

  - name: a late snapshot fires, and an account that has not changed does not
    interval: 1m
    input_series:
      - series: 'ars_snapshot_overdue_seconds{instance="one", account="late"}'
        values: "7000+60x15"
      - series: 'ars_snapshot_overdue_seconds{instance="one", account="idle"}'
        values: "0x15"
    alert_rule_test:
      - { alertname: ArsSnapshotOverdue, eval_time: 8m, exp_alerts: [] }
      - alertname: ArsSnapshotOverdue
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: one, account: late }
            exp_annotations:
              summary: "The full snapshot of late on one is over 2 hours late."
              runbook_url: docs/ars-operations.md#arssnapshotoverdue

  - name: a failed verify fires
    interval: 1m
    input_series:
      - series: 'ars_verify_failing{instance="one", account="damaged"}'
        values: "1x9"
      - series: 'ars_verify_failing{instance="one", account="sound"}'
        values: "0x9"
    alert_rule_test:
      - { alertname: ArsVerifyFailing, eval_time: 4m, exp_alerts: [] }
      - alertname: ArsVerifyFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, instance: one, account: damaged }
            exp_annotations:
              summary: "The last verify of damaged on one failed, so a restore may too."
              runbook_url: docs/ars-operations.md#arsverifyfailing

  - name: an old verify fires, and a recent one, an empty account or verifies that are off do not
    interval: 1m
    input_series:
      - series: 'ars_verify_interval_seconds{instance="one"}'
        values: "3600x450"
      - series: 'ars_last_verify_success_timestamp_seconds{instance="one", account="old"}'
        values: "1x450"
      - series: 'ars_epoch{instance="one", account="old"}'
        values: "1x450"
      - series: 'ars_last_verify_success_timestamp_seconds{instance="one", account="recent"}'
        values: "0+60x450"
      - series: 'ars_epoch{instance="one", account="recent"}'
        values: "1x450"
      - series: 'ars_last_verify_success_timestamp_seconds{instance="one", account="empty"}'
        values: "0x450"
      - series: 'ars_epoch{instance="one", account="empty"}'
        values: "0x450"
      - series: 'ars_verify_interval_seconds{instance="off"}'
        values: "1e300x450"
      - series: 'ars_last_verify_success_timestamp_seconds{instance="off", account="old"}'
        values: "1x450"
      - series: 'ars_epoch{instance="off", account="old"}'
        values: "1x450"
    alert_rule_test:
      - { alertname: ArsVerifyOverdue, eval_time: 7h, exp_alerts: [] }
      - alertname: ArsVerifyOverdue
        eval_time: 7h10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: one, account: old }
            exp_annotations:
              summary: "old on one has not been verified for longer than its interval."
              runbook_url: docs/ars-operations.md#arsverifyoverdue
