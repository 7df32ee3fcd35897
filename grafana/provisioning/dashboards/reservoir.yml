apiVersion: 1

providers:
  - name: reservoir
    folder: Reservoir
    type: file
    options:
      # Copy the files of grafana/dashboards here.
      path: /var/lib/grafana/dashboards/reservoir
