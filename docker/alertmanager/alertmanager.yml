# As shipped, an alert shows at http://127.0.0.1:9093 and is sent nowhere. To reach someone, fill in and uncomment a
# receiver below, then: docker compose restart alertmanager. No alert holds patient data.
route:
  receiver: site
  group_by: [alertname, model]
  group_wait: 30s
  repeat_interval: 24h

receivers:
  - name: site
    # email_configs:
    #   - { to: radiology-it@example.org, from: demur@example.org, smarthost: "mail.example.org:587" }
    # webhook_configs:
    #   - { url: "https://chat.example.org/hook" }
