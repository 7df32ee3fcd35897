groups:
  - name: reservoir
    rules:
      - alert: ReservoirDown
        expr: up{job="reservoir"} == 0 or reservoir_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} does not answer, or cannot read its file."
          runbook_url: docs/runbook.md#reservoirdown

      # A full reservoir that drains slowly opens and shuts between scrapes, so count refusals too.
      # The window is shorter than `for`, so that a single refusal does not fire.
      # What shuts every stream, such as the disk, is taken from the file's series, to fire once.
      - alert: ReservoirRefusing
        expr: |
          reservoir_stream_limiting{reason=~"pending_.+|dead_letters|paused"} == 1
          or
          rate(reservoir_stream_refusals_total{reason=~"pending_.+|dead_letters|overloaded"}[2m]) > 0
          or
          reservoir_limiting{reason!~"pending_.+|dead_letters|paused"} == 1
          or
          rate(reservoir_refusals_total{reason=~"disk_.+"}[2m]) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is refusing events{{ with $labels.stream }} in {{ . }}{{ end }}: {{ $labels.reason }}."
          runbook_url: docs/runbook.md#reservoirrefusing

      - record: reservoir:until_full:seconds
        expr: |
          (reservoir_stream_quota_rows - reservoir_stream_pending_rows)
          / (deriv(reservoir_stream_pending_rows[10m]) > 0)
        labels:
          resource: pending_rows
      - record: reservoir:until_full:seconds
        expr: |
          (reservoir_stream_quota_bytes - reservoir_stream_pending_bytes)
          / (deriv(reservoir_stream_pending_bytes[10m]) > 0)
        labels:
          resource: pending_bytes
      # Streams that grow together fill the file sooner than any one of them would.
      - record: reservoir:until_full:seconds
        expr: |
          (reservoir_max_pending_rows - reservoir_pending_rows)
          / (deriv(reservoir_pending_rows[10m]) > 0)
          and (count without (stream) (deriv(reservoir_stream_pending_rows[10m]) > 0) > 1)
        labels:
          resource: pending_rows
      - record: reservoir:until_full:seconds
        expr: |
          (reservoir_max_pending_bytes - reservoir_pending_bytes)
          / (deriv(reservoir_pending_bytes[10m]) > 0)
          and (count without (stream) (deriv(reservoir_stream_pending_bytes[10m]) > 0) > 1)
        labels:
          resource: pending_bytes
      - record: reservoir:until_full:seconds
        expr: |
          (reservoir_disk_available_bytes - reservoir_reserve_bytes)
          / (-deriv(reservoir_disk_available_bytes[10m]) > 0)
        labels:
          resource: disk

      - alert: ReservoirFillingUp
        expr: reservoir:until_full:seconds > 0 < 3600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} will be full within an hour: {{ $labels.resource }}{{ with $labels.stream }} in {{ . }}{{ end }}."
          runbook_url: docs/runbook.md#reservoirfillingup

      - alert: ReservoirBacklogOld
        expr: reservoir_stream_oldest_pending_seconds > 15 * 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has held an event in {{ $labels.stream }} for over 15 minutes."
          runbook_url: docs/runbook.md#reservoirbacklogold

      - alert: ReservoirDeliveryPaused
        expr: reservoir_stream_delivery_paused == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "Delivery of {{ $labels.stream }} on {{ $labels.instance }} has been paused for an hour."
          runbook_url: docs/runbook.md#reservoirdeliverypaused

      - alert: ReservoirDownstreamFailing
        expr: reservoir_stream_forward_backing_off == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot deliver {{ $labels.stream }} to its downstream."
          runbook_url: docs/runbook.md#reservoirdownstreamfailing

      - alert: ReservoirDeadLetters
        expr: reservoir_stream_dead_letter_rows > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} holds dead letters in {{ $labels.stream }}: {{ $value }}."
          runbook_url: docs/runbook.md#reservoirdeadletters

      - alert: ReservoirStorageFailing
        expr: increase(reservoir_storage_failures_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "Storage on {{ $labels.instance }} has failed: {{ $labels.reason }}."
          runbook_url: docs/runbook.md#reservoirstoragefailing

      - alert: ReservoirDamaged
        expr: increase(reservoir_events_damaged_total[1h]) > 0 or reservoir_lost_events > 0
        labels:
          severity: critical
        annotations:
          summary: "Events on {{ $labels.instance }} are damaged or missing."
          runbook_url: docs/runbook.md#reservoirdamaged

      - alert: ReservoirDiskUnknown
        expr: reservoir_disk_known == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot read its free disk space."
          runbook_url: docs/runbook.md#reservoirdiskunknown

      - alert: ReservoirWalLarge
        expr: reservoir_wal_bytes > 256 * 1024 * 1024
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The write-ahead log on {{ $labels.instance }} stays above 256 MiB."
          runbook_url: docs/runbook.md#reservoirwallarge

      - alert: ReservoirMaintenanceStalled
        expr: reservoir_maintenance_age_seconds > 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Maintenance on {{ $labels.instance }} does not finish."
          runbook_url: docs/runbook.md#reservoirmaintenancestalled

      - alert: ReservoirCredentialsWrong
        expr: increase(reservoir_http_denied_total{cause=~"wrong_token|wrong_signature"}[15m]) > 5
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is turning requests away: {{ $labels.cause }}."
          runbook_url: docs/runbook.md#reservoircredentialswrong

      - alert: ReservoirDoorShut
        expr: |
          sum without (cause) (increase(reservoir_stream_denied_total{cause=~"wrong_.*"}[1h])) > 0
          unless increase(reservoir_stream_events_accepted_total[1h]) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The door of {{ $labels.stream }} on {{ $labels.instance }} refuses every proof."
          runbook_url: docs/runbook.md#reservoirdoorshut

      - alert: ReservoirReloadFailed
        expr: reservoir_config_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} could not reload, and runs on older settings."
          runbook_url: docs/runbook.md#reservoirreloadfailed

      - alert: ReservoirKeysShortened
        expr: reservoir_keys_shortened_to_seconds >= 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} forgets idempotency keys early."
          runbook_url: docs/runbook.md#reservoirkeysshortened
