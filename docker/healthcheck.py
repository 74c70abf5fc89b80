"""The image's health check: fails unless the service in this container is ready."""

import os
import ssl
from http.client import HTTPConnection, HTTPSConnection

port = int(os.environ.get("DEMUR_PORT") or 8000)
connection = HTTPConnection("127.0.0.1", port, timeout=5)
if os.environ.get("DEMUR_TLS_CERT"):
    # The certificate names the service's public host, not loopback.
    connection = HTTPSConnection("127.0.0.1", port, timeout=5, context=ssl._create_unverified_context())
connection.request("GET", "/readyz")
raise SystemExit(connection.getresponse().status != 200)
