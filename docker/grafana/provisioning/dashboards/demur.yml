apiVersion: 1
providers:
  - { name: Demur, type: file, options: { path: /etc/grafana/dashboards } }
