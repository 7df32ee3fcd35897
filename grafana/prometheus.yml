# prometheus --config.file=grafana/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules/*.yml

scrape_configs:
  - job_name: reservoir
    static_configs:
      - targets: ["127.0.0.1:8470"]

  # For `ars serve`:
  # - job_name: ars
  #   static_configs:
  #     - targets: ["127.0.0.1:8471"]
