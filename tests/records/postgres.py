"""A PostgreSQL cluster and a PgBouncer for the tests, each on a free loopback port."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from tests.programs import start_program, wait_until
from tests.servers import find_free_port

_SERVER_USER = "nobody" if os.geteuid() == 0 else None  # neither server runs as root


class PostgresCluster:
    def __init__(self, bin_directory, directory, fsync):
        self._bin_directory = bin_directory
        self._data_directory = directory / "data"
        self._fsync = fsync
        self.port = find_free_port()
        if _SERVER_USER:
            shutil.chown(directory, _SERVER_USER)
        self._run("initdb", "--username=demur", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync={self._fsync}"
        self._run("pg_ctl", "start", "--wait", "--log", self._data_directory.with_name("log"), "--options", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=fast")

    def get_url(self, database="postgres"):
        return f"postgresql://demur:secret-password@127.0.0.1:{self.port}/{database}"

    def create_database(self, options=""):
        """Create a database with the SQL `options`, and return its URL."""
        name = f"records_{uuid.uuid4().hex}"
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.get_url(name)

    def _run(self, name, *arguments):
        command = [self._bin_directory / name, "--pgdata", self._data_directory, *arguments]
        result = subprocess.run(command, user=_SERVER_USER, cwd="/", capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr


@contextmanager
def run_cluster(fsync=False):
    initdb_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if not initdb_paths[-1]:
        pytest.skip("needs PostgreSQL: .ci/run shows how to install it")
    with tempfile.TemporaryDirectory() as directory:
        cluster = PostgresCluster(Path(initdb_paths[-1]).parent, Path(directory), fsync)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.stop()


@contextmanager
def run_pgbouncer(cluster, url):
    """Run a PgBouncer in transaction mode in front of `cluster`, and yield `url` as it is reached through that."""
    port = find_free_port()
    pooled_url = url.replace(f":{cluster.port}/", f":{port}/")

    def is_ready():
        with suppress(psycopg.OperationalError), psycopg.connect(pooled_url):
            return True

    with tempfile.NamedTemporaryFile("w", suffix=".ini") as config:
        config.write(
            f"[databases]\n* = host=127.0.0.1 port={cluster.port} user=demur\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        config.flush()
        Path(config.name).chmod(0o644)
        with start_program("pgbouncer", config.name, user=_SERVER_USER, cwd="/") as read_log:
            wait_until(is_ready, read_log)
            yield pooled_url
