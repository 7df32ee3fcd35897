# promtool test rules grafana/rule-tests/reservoir.yml
# Each test has an instance that must fire, beside ones that must not.
rule_files:
  - ../rules/reservoir.yml

evaluation_interval: 1m

tests:
  - name: a dead server or an unreadable file fires, and a restart does not
    interval: 1m
    input_series:
      - series: 'up{job="reservoir", instance="dead"}'
        values: "0x5"
      - series: 'up{job="reservoir", instance="restarted"}'
        values: "1 1 1 0 1 1"
      - series: 'up{job="other", instance="other"}'
        values: "0x5"
      - series: 'reservoir_up{instance="unreadable"}'
        values: "0x5"
    alert_rule_test:
      - { alertname: ReservoirDown, eval_time: 1m, exp_alerts: [] }
      - alertname: ReservoirDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, job: reservoir, instance: dead }
            exp_annotations:
              summary: "dead does not answer, or cannot read its file."
              runbook_url: docs/runbook.md#reservoirdown
          - exp_labels: { severity: critical, instance: unreadable }
            exp_annotations:
              summary: "unreadable does not answer, or cannot read its file."
              runbook_url: docs/runbook.md#reservoirdown

  - name: being shut or refusing steadily fires, and one refusal or a client's mistakes do not
    interval: 1m
    input_series:
      - series: 'reservoir_limiting{instance="shut", reason="disk_reserve"}'
        values: "1x9"
      - series: 'reservoir_stream_limiting{instance="shut", stream="a", reason="disk_reserve"}'
        values: "1x9"
      - series: 'reservoir_stream_limiting{instance="flapping", stream="a", reason="pending_bytes"}'
        values: "0x9"
      - series: 'reservoir_stream_refusals_total{instance="flapping", stream="a", reason="pending_bytes"}'
        values: "0+5x9"
      - series: 'reservoir_stream_refusals_total{instance="once", stream="a", reason="pending_rows"}'
        values: "0 1x8"
      - series: 'reservoir_stream_refusals_total{instance="mistaken", stream="a", reason="invalid_event"}'
        values: "0+5x9"
    alert_rule_test:
      - { alertname: ReservoirRefusing, eval_time: 2m, exp_alerts: [] }
      - alertname: ReservoirRefusing
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: shut, reason: disk_reserve }
            exp_annotations:
              summary: "shut is refusing events: disk_reserve."
              runbook_url: docs/runbook.md#reservoirrefusing
          - exp_labels: { severity: critical, instance: flapping, stream: a, reason: pending_bytes }
            exp_annotations:
              summary: "flapping is refusing events in a: pending_bytes."
              runbook_url: docs/runbook.md#reservoirrefusing

  - name: fast growth towards any limit fires, and slow growth, draining or no limit does not
    interval: 1m
    input_series:
      - series: 'reservoir_stream_quota_rows{instance="fast", stream="a"}'
        values: "1000x20"
      - series: 'reservoir_stream_pending_rows{instance="fast", stream="a"}'
        values: "0+20x20"
      - series: 'reservoir_stream_quota_bytes{instance="fast", stream="a"}'
        values: "5000x20"
      - series: 'reservoir_stream_pending_bytes{instance="fast", stream="a"}'
        values: "0+100x20"
      - series: 'reservoir_reserve_bytes{instance="fast"}'
        values: "9000x20"
      - series: 'reservoir_disk_available_bytes{instance="fast"}'
        values: "10000-20x20"
      - series: 'reservoir_stream_quota_rows{instance="slow", stream="a"}'
        values: "1000x20"
      - series: 'reservoir_stream_pending_rows{instance="slow", stream="a"}'
        values: "0+10x20"
      - series: 'reservoir_stream_quota_rows{instance="draining", stream="a"}'
        values: "1000x20"
      - series: 'reservoir_stream_pending_rows{instance="draining", stream="a"}'
        values: "990-20x20"
      - series: 'reservoir_stream_quota_rows{instance="unlimited", stream="a"}'
        values: "Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf"
      - series: 'reservoir_stream_pending_rows{instance="unlimited", stream="a"}'
        values: "0+900x20"
    alert_rule_test:
      - { alertname: ReservoirFillingUp, eval_time: 4m, exp_alerts: [] }
      - alertname: ReservoirFillingUp
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: fast, stream: a, resource: pending_rows }
            exp_annotations:
              summary: "fast will be full within an hour: pending_rows in a."
              runbook_url: docs/runbook.md#reservoirfillingup
          - exp_labels: { severity: warning, instance: fast, stream: a, resource: pending_bytes }
            exp_annotations:
              summary: "fast will be full within an hour: pending_bytes in a."
              runbook_url: docs/runbook.md#reservoirfillingup
          - exp_labels: { severity: warning, instance: fast, resource: disk }
            exp_annotations:
              summary: "fast will be full within an hour: disk."
              runbook_url: docs/runbook.md#reservoirfillingup

  - name: streams that would fill the file only together fire for the file
    interval: 1m
    input_series:
      - series: 'reservoir_max_pending_rows{instance="both"}'
        values: "1000x20"
      - series: 'reservoir_pending_rows{instance="both"}'
        values: "0+20x20"
      - series: 'reservoir_stream_pending_rows{instance="both", stream="a"}'
        values: "0+10x20"
      - series: 'reservoir_stream_pending_rows{instance="both", stream="b"}'
        values: "0+10x20"
    alert_rule_test:
      - alertname: ReservoirFillingUp
        eval_time: 10m
        exp_alerts:
          - exp_labels: { severity: warning, instance: both, resource: pending_rows }
            exp_annotations:
              summary: "both will be full within an hour: pending_rows."
              runbook_url: docs/runbook.md#reservoirfillingup

  - name: a damaged or a missing event fires at once
    interval: 1m
    input_series:
      - series: 'reservoir_events_damaged_total{instance="flipped"}'
        values: "0 0 1 1"
      - series: 'reservoir_lost_events{instance="short"}'
        values: "0 0 2 2"
      - series: 'reservoir_lost_events{instance="sound"}'
        values: "0x3"
    alert_rule_test:
      - { alertname: ReservoirDamaged, eval_time: 1m, exp_alerts: [] }
      - alertname: ReservoirDamaged
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, instance: flipped }
            exp_annotations:
              summary: "Events on flipped are damaged or missing."
              runbook_url: docs/runbook.md#reservoirdamaged
          - exp_labels: { severity: critical, instance: short }
            exp_annotations:
              summary: "Events on short are damaged or missing."
              runbook_url: docs/runbook.md#reservoirdamaged

  - name: an event that waits fires, and a busy but moving backlog does not
    interval: 1m
    input_series:
      - series: 'reservoir_stream_oldest_pending_seconds{instance="stuck", stream="a"}'
        values: "0+60x25"
      - series: 'reservoir_stream_oldest_pending_seconds{instance="moving", stream="a"}'
        values: "600x25"
    alert_rule_test:
      - { alertname: ReservoirBacklogOld, eval_time: 20m, exp_alerts: [] }
      - alertname: ReservoirBacklogOld
        eval_time: 21m
        exp_alerts:
          - exp_labels: { severity: warning, instance: stuck, stream: a }
            exp_annotations:
              summary: "stuck has held an event in a for over 15 minutes."
              runbook_url: docs/runbook.md#reservoirbacklogold

  - name: dead letters fire until they are dealt with
    interval: 1m
    input_series:
      - series: 'reservoir_stream_dead_letter_rows{instance="left", stream="a"}'
        values: "3x9"
      - series: 'reservoir_stream_dead_letter_rows{instance="redriven", stream="a"}'
        values: "3 3 3 0x6"
    alert_rule_test:
      - { alertname: ReservoirDeadLetters, eval_time: 4m, exp_alerts: [] }
      - alertname: ReservoirDeadLetters
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: left, stream: a }
            exp_annotations:
              summary: "left holds dead letters in a: 3."
              runbook_url: docs/runbook.md#reservoirdeadletters

  - name: one storage failure fires at once, and an old count or a restart does not
    interval: 1m
    input_series:
      - series: 'reservoir_storage_failures_total{instance="failing", reason="storage_io"}'
        values: "0 0 0 1 1"
      - series: 'reservoir_storage_failures_total{instance="restarted", reason="storage_io"}'
        values: "4 4 0 0 0"
    alert_rule_test:
      - { alertname: ReservoirStorageFailing, eval_time: 2m, exp_alerts: [] }
      - alertname: ReservoirStorageFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: failing, reason: storage_io }
            exp_annotations:
              summary: "Storage on failing has failed: storage_io."
              runbook_url: docs/runbook.md#reservoirstoragefailing

  - name: unreadable free space fires when it lasts
    interval: 1m
    input_series:
      - series: 'reservoir_disk_known{instance="blind"}'
        values: "0x9"
      - series: 'reservoir_disk_known{instance="blinked"}'
        values: "1 0 1x7"
    alert_rule_test:
      - { alertname: ReservoirDiskUnknown, eval_time: 4m, exp_alerts: [] }
      - alertname: ReservoirDiskUnknown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: blind }
            exp_annotations:
              summary: "blind cannot read its free disk space."
              runbook_url: docs/runbook.md#reservoirdiskunknown

  - name: a log that stays large fires, and one that shrinks after a backup does not
    interval: 1m
    input_series:
      - series: 'reservoir_wal_bytes{instance="pinned"}'
        values: "300000000x20"
      - series: 'reservoir_wal_bytes{instance="shrunk"}'
        values: "300000000x9 4000000x10"
    alert_rule_test:
      - { alertname: ReservoirWalLarge, eval_time: 14m, exp_alerts: [] }
      - alertname: ReservoirWalLarge
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: pinned }
            exp_annotations:
              summary: "The write-ahead log on pinned stays above 256 MiB."
              runbook_url: docs/runbook.md#reservoirwallarge

  - name: maintenance that has stopped fires, and one slow pass does not
    interval: 1m
    input_series:
      - series: 'reservoir_maintenance_age_seconds{instance="stopped"}'
        values: "61+60x9"
      - series: 'reservoir_maintenance_age_seconds{instance="slow_once"}'
        values: "70 130 1x8"
    alert_rule_test:
      - { alertname: ReservoirMaintenanceStalled, eval_time: 4m, exp_alerts: [] }
      - alertname: ReservoirMaintenanceStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: stopped }
            exp_annotations:
              summary: "Maintenance on stopped does not finish."
              runbook_url: docs/runbook.md#reservoirmaintenancestalled

  - name: keys cut short by their cap fire
    interval: 1m
    input_series:
      - series: 'reservoir_keys_shortened_to_seconds{instance="capped"}'
        values: "600x20"
      - series: 'reservoir_keys_shortened_to_seconds{instance="roomy"}'
        values: "NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN NaN"
    alert_rule_test:
      - { alertname: ReservoirKeysShortened, eval_time: 14m, exp_alerts: [] }
      - alertname: ReservoirKeysShortened
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: capped }
            exp_annotations:
              summary: "capped forgets idempotency keys early."
              runbook_url: docs/runbook.md#reservoirkeysshortened

  - name: a pause that lasts fires once, and a short one does not
    interval: 1m
    input_series:
      - series: 'reservoir_stream_delivery_paused{instance="forgotten", stream="a"}'
        values: "1x60"
      - series: 'reservoir_stream_delivery_paused{instance="deployed", stream="a"}'
        values: "0x30 1x30"
      - series: 'reservoir_limiting{instance="shut", reason="paused"}'
        values: "1x60"
      - series: 'reservoir_stream_limiting{instance="shut", stream="default", reason="paused"}'
        values: "1x60"
    alert_rule_test:
      - alertname: ReservoirDeliveryPaused
        eval_time: 60m
        exp_alerts:
          - exp_labels: { severity: warning, instance: forgotten, stream: a }
            exp_annotations:
              summary: "Delivery of a on forgotten has been paused for an hour."
              runbook_url: docs/runbook.md#reservoirdeliverypaused
      - alertname: ReservoirRefusing
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: shut, stream: default, reason: paused }
            exp_annotations:
              summary: "shut is refusing events in default: paused."
              runbook_url: docs/runbook.md#reservoirrefusing

  - name: a failed reload fires unless it is soon mended
    interval: 1m
    input_series:
      - series: 'reservoir_config_last_reload_successful{instance="broken"}'
        values: "0x5"
      - series: 'reservoir_config_last_reload_successful{instance="mended"}'
        values: "0 0 1x3"
    alert_rule_test:
      - alertname: ReservoirReloadFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: broken }
            exp_annotations:
              summary: "broken could not reload, and runs on older settings."
              runbook_url: docs/runbook.md#reservoirreloadfailed

  - name: a wrong secret fires, and neither one slip nor a scanner does
    interval: 1m
    input_series:
      - series: 'reservoir_http_denied_total{instance="rotated", cause="wrong_signature"}'
        values: "0+1x15"
      - series: 'reservoir_http_denied_total{instance="slip", cause="wrong_token"}'
        values: "0x5 1x10"
      - series: 'reservoir_http_denied_total{instance="scanned", cause="no_credentials"}'
        values: "0+100x15"
    alert_rule_test:
      - alertname: ReservoirCredentialsWrong
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: rotated, cause: wrong_signature }
            exp_annotations:
              summary: "rotated is turning requests away: wrong_signature."
              runbook_url: docs/runbook.md#reservoircredentialswrong

  - name: one wrong proof at a door that admits nothing fires
    interval: 1m
    input_series:
      - series: 'reservoir_stream_denied_total{instance="i", stream="wrong", cause="wrong_signature"}'
        values: "0x5 1x10"
      - series: 'reservoir_stream_events_accepted_total{instance="i", stream="wrong"}'
        values: "0x15"
      - series: 'reservoir_stream_denied_total{instance="i", stream="busy", cause="wrong_token"}'
        values: "0x5 1x10"
      - series: 'reservoir_stream_events_accepted_total{instance="i", stream="busy"}'
        values: "0+1x15"
      - series: 'reservoir_stream_denied_total{instance="i", stream="scanned", cause="no_credentials"}'
        values: "0+100x15"
    alert_rule_test:
      - alertname: ReservoirDoorShut
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: i, stream: wrong }
            exp_annotations:
              summary: "The door of wrong on i refuses every proof."
              runbook_url: docs/runbook.md#reservoirdoorshut

  - name: a lasting outage downstream fires, and a short one does not
    interval: 1m
    input_series:
      - series: 'reservoir_stream_forward_backing_off{instance="cut_off", stream="a"}'
        values: "1x9"
      - series: 'reservoir_stream_forward_backing_off{instance="recovered", stream="a"}'
        values: "1 1 1 0x6"
    alert_rule_test:
      - { alertname: ReservoirDownstreamFailing, eval_time: 4m, exp_alerts: [] }
      - alertname: ReservoirDownstreamFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: cut_off, stream: a }
            exp_annotations:
              summary: "cut_off cannot deliver a to its downstream."
              runbook_url: docs/runbook.md#reservoirdownstreamfailing
