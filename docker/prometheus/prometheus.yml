# Outside Compose, replace the targets, and the /monitoring/password credentials (see docker/setup_monitoring.py).
global:
  scrape_interval: 15s
  evaluation_interval: 30s

rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
      basic_auth: { username: demur, password_file: /monitoring/password }

scrape_configs:
  - job_name: demur
    authorization: { credentials_file: /monitoring/password }
    # Docker's DNS gives one address for each replica.
    dns_sd_configs:
      - { names: [demur], type: A, port: 9464, refresh_interval: 15s }
