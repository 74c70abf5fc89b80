# Demur, Prometheus, Alertmanager and Grafana. ORTHANC_PASSWORD in .env adds Orthanc, and DEMUR_POSTGRES_PASSWORD a
# database for the records. docs/deployment.md lists the variables.
name: demur

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # which rotates its files

x-after-setup: &after-setup
  monitoring-setup: { condition: service_completed_successfully }

x-has-keys: &has-keys
  DEMUR_HAS_KEYS: ${DEMUR_API_KEYS:+api}${DEMUR_PREDICT_KEYS:+predict}

# With API keys, the probe gets a 401. A password here would show in the host's process list.
x-probe: &probe
  test:
    - CMD-SHELL
    - case $$(wget -q -O /dev/null "$$PROBE_URL" 2>&1) in "" | *" 401 "*) ;; *) exit 1 ;; esac
  start_period: 60s

services:
  demur:
    <<: *confined
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: demur
    init: true
    ports: ["127.0.0.1:${DEMUR_PORTS:-8000}:8000"]
    environment:
      DEMUR_API_KEYS: ${DEMUR_API_KEYS:-}
      DEMUR_PREDICT_KEYS: ${DEMUR_PREDICT_KEYS:-}
      # Safe only while the port above is on loopback.
      DEMUR_ALLOW_NO_KEY: "true"
      DEMUR_ALLOWED_HOSTS: demur,${DEMUR_ALLOWED_HOSTS:-}
      DEMUR_METRICS_PORT: "9464"
      # On Linux, every local user can reach a container's unpublished ports.
      DEMUR_METRICS_KEYS_FILE: /monitoring/password
      DEMUR_MODELS: ${DEMUR_MODELS:+/models}
      DEMUR_DECODERS: ${DEMUR_DECODERS:-4}
      # Nothing is stored unless DEMUR_RECORDS or DEMUR_POSTGRES_PASSWORD is set. See docker/entrypoint.py.
      DEMUR_RECORDS: ${DEMUR_RECORDS:-${DEMUR_POSTGRES_PASSWORD:+postgresql://demur@postgres/demur}}
      PGPASSWORD: ${DEMUR_POSTGRES_PASSWORD:-} # in the URL, some of its characters would need escaping
      DEMUR_RECORDS_KEY: ${DEMUR_RECORDS_KEY:-}
      DEMUR_RECORDS_DAYS: ${DEMUR_RECORDS_DAYS:-}
      DEMUR_SHADOW_MODELS: ${DEMUR_SHADOW_MODELS:+/shadow-models}
    depends_on:
      <<: *after-setup
      postgres: { condition: service_healthy, required: false }
    # From the formula in docs/deployment.md. With no swap, since that would put uploads on the disk.
    mem_limit: ${DEMUR_MEMORY:-14g}
    memswap_limit: ${DEMUR_MEMORY:-14g}
    volumes:
      - ${DEMUR_MODELS:-./models}:/models:ro
      - ${DEMUR_SHADOW_MODELS:-./models}:/shadow-models:ro
      - records:/records
      - results:/results:ro # for `docker compose cp`, and so that `down --volumes` deletes it
      - monitoring:/monitoring:ro
    tmpfs: [/tmp]
    stop_grace_period: 3m

  # docker compose run --rm validate evaluate|calibrate ...
  validate:
    <<: *confined
    profiles: [validate]
    restart: "no"
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: validate
    init: true
    environment:
      PGPASSWORD: ${DEMUR_POSTGRES_PASSWORD:-}
      DEMUR_RECORDS_KEY: ${DEMUR_RECORDS_KEY:-}
    volumes:
      - ${DEMUR_MODELS:-./models}:/models:ro
      - ${DEMUR_SHADOW_MODELS:-./models}:/shadow-models:ro
      - records:/records # SQLite's readers write to its shared-memory file
      - results:/results
    tmpfs: [/tmp]

  monitoring-setup:
    <<: *confined
    restart: "no"
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: monitoring-setup
    network_mode: none
    environment: *has-keys
    volumes: ["monitoring:/monitoring"]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.config.file=/monitoring/web.yml
    depends_on: *after-setup
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - metrics:/prometheus
      - monitoring:/monitoring:ro
    environment:
      PROBE_URL: http://127.0.0.1:9090/-/ready
    healthcheck: *probe

  alertmanager:
    <<: *confined
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address= # it has no peers
      - --web.config.file=/monitoring/web.yml
    depends_on: *after-setup
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./docker/alertmanager:/etc/alertmanager:ro
      - alerts:/alertmanager
      - monitoring:/monitoring:ro
    environment:
      PROBE_URL: http://127.0.0.1:9093/-/ready
    healthcheck: *probe

  grafana:
    <<: *confined
    image: grafana/grafana:12.3.1
    depends_on: *after-setup
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./docker/grafana:/etc/grafana:ro
      - monitoring:/monitoring:ro
    # Everything is provisioned. A stored database would keep the password that it was created with.
    tmpfs: [/tmp, "/var/lib/grafana:uid=472"]
    environment:
      <<: *has-keys # a change recreates the container, since Grafana reads its settings only at start-up
      PROBE_URL: http://127.0.0.1:3000/api/health
    healthcheck: *probe

  orthanc:
    <<: *confined
    extends: { file: docker/profiles.yml, service: "orthanc${ORTHANC_PASSWORD:+-enabled}" }
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: orthanc
    ports:
      - "${ORTHANC_DICOM_ADDRESS:-127.0.0.1}:4242:4242"
      - "127.0.0.1:8042:8042"
    environment:
      ORTHANC_PASSWORD: ${ORTHANC_PASSWORD:-}
      ORTHANC_STABLE_SECONDS: ${ORTHANC_STABLE_SECONDS:-60}
      DEMUR_URL: http://demur:8000/predict?${DEMUR_QUERY:-}
      DEMUR_API_KEYS: ${DEMUR_PREDICT_KEYS:-${DEMUR_API_KEYS:-}}
    volumes: ["pacs:/var/lib/pacs"]
    tmpfs: [/tmp]

  # It has no published port, and does not start without a password.
  postgres:
    <<: *confined
    extends: { file: docker/profiles.yml, service: "postgres${DEMUR_POSTGRES_PASSWORD:+-enabled}" }
    image: postgres:17.6
    user: postgres
    command: [postgres, -c, log_error_verbosity=terse] # an error's detail may quote a row
    environment:
      POSTGRES_USER: demur
      POSTGRES_PASSWORD: ${DEMUR_POSTGRES_PASSWORD:-}
    volumes: ["postgres:/var/lib/postgresql/data"]
    tmpfs: [/tmp, /var/run/postgresql]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, demur]
      interval: 5s
      start_period: 60s

volumes:
  records:
  postgres:
  alerts:
  metrics:
  monitoring:
  results:
  pacs:
