# docker-compose.yml extends the "-enabled" entry once a service's password is set. A service with no profile is covered
# by every command: `up` starts it, and `stop` and `down` do not leave it running.
services:
  orthanc: { profiles: [pacs] }
  orthanc-enabled: { profiles: [] }
  postgres: { profiles: [postgres] }
  postgres-enabled: { profiles: [] }
