groups:
  - name: ars
    rules:
      - alert: ArsDown
        expr: up{job="ars"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          runbook_url: docs/ars-operations.md#arsdown

      - alert: ArsAccountDown
        expr: ars_account_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The database of {{ $labels.account }} on {{ $labels.instance }} cannot be read."
          runbook_url: docs/ars-operations.md#arsaccountdown

      - alert: ArsFenced
        expr: ars_fenced == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.account }} on {{ $labels.instance }} takes no writes: another store owns its objects."
          runbook_url: docs/ars-operations.md#arsfenced

      # A nearly full outbox still admits, yet refuses most writes, so its share counts too.
      - alert: ArsRefusing
        expr: (ars_admission_open == 0 or ars_mirror_quota_utilization > 0.99) unless ars_fenced == 1
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.account }} on {{ $labels.instance }} is refusing writes."
          runbook_url: docs/ars-operations.md#arsrefusing

      - alert: ArsMirrorLagging
        expr: ars_mirror_lag_seconds > 300 unless ars_fenced == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.account }} on {{ $labels.instance }} has changes over 5 minutes old that are not mirrored."
          runbook_url: docs/ars-operations.md#arsmirrorlagging

      - alert: ArsQuotaFilling
        expr: ars_mirror_quota_utilization > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Unmirrored changes of {{ $labels.account }} on {{ $labels.instance }} take over half of their quota."
          runbook_url: docs/ars-operations.md#arsquotafilling

      # The second half is for a program that runs its own alarms, and has no ars_alarm_failing.
      - alert: ArsAlarmFailing
        expr: |
          (
            ars_alarm_failing == 1
            or
            time() - (ars_last_alarm_success_timestamp_seconds > 0) > 3600
          )
          unless ars_fenced == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The alarm of {{ $labels.account }} on {{ $labels.instance }} does not finish its passes."
          runbook_url: docs/ars-operations.md#arsalarmfailing

      - alert: ArsSnapshotOverdue
        expr: ars_snapshot_overdue_seconds > 2 * 3600 unless ars_fenced == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The full snapshot of {{ $labels.account }} on {{ $labels.instance }} is over 2 hours late."
          runbook_url: docs/ars-operations.md#arssnapshotoverdue

      - alert: ArsVerifyFailing
        expr: ars_verify_failing == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The last verify of {{ $labels.account }} on {{ $labels.instance }} failed, so a restore may too."
          runbook_url: docs/ars-operations.md#arsverifyfailing

      # An account with epoch 0 has no objects to verify yet.
      - alert: ArsVerifyOverdue
        expr: |
          (
            time() - ars_last_verify_success_timestamp_seconds
            > on (job, instance) group_left ars_verify_interval_seconds
          )
          and ars_epoch > 0
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.account }} on {{ $labels.instance }} has not been verified for longer than its interval."
          runbook_url: docs/ars-operations.md#arsverifyoverdue
