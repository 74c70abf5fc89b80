"""Runs the manual's shell commands in a fresh copy of the checkout, against the engine that DOCKER_HOST names."""

import json
import os
import re
import shutil
import subprocess
from collections import deque
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT_NAME = "demur-test"  # not "demur", so that `down --volumes` cannot delete a real deployment's data
COMMAND_TIMEOUT_S = 1800  # a command may have to build the images


def list_manual_pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def list_documented_commands():
    """Return every line, in order, of the shell blocks that use Compose or Orthanc, without comments."""
    commands = []
    for page in list_manual_pages():
        for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
            if page.name != "README.md" and re.search("docker compose|ORTHANC_PASSWORD", block):
                commands += [re.sub(r"\s+#.*", "", line) for line in block.splitlines()]
    return commands


def copy_checkout(destination):
    """Copy the files that git tracks or would track, so that neither .env nor a build output is present."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, destination / name)


class Stack:
    """A user's shell in the checkout at `directory`. Shell variables persist between commands."""

    def __init__(self, directory):
        self.directory = directory
        self.pending_commands = deque(list_documented_commands())
        self.executed_commands = []
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("DEMUR_", "ORTHANC_", "COMPOSE_"))
        }
        self.environment |= {"COMPOSE_PROJECT_NAME": PROJECT_NAME, "ORTHANC_STABLE_SECONDS": "2", "no_proxy": "*"}

    def run_command(self, command):
        """Run a shell command that must succeed, and return its standard output."""
        variables_path = self.directory.with_name("variables")
        process = subprocess.run(
            ["bash", "-e", "-o", "allexport", "-c", f"{command}\nenv -0 >'{variables_path}'"],
            cwd=self.directory,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=COMMAND_TIMEOUT_S,
        )
        assert process.returncode == 0, f"{command}\n{process.stdout[-4000:]}\n{process.stderr[-4000:]}"
        self.environment = dict(entry.split("=", 1) for entry in variables_path.read_text().split("\0") if entry)
        self.executed_commands.append(command)
        return process.stdout

    def run_manual_through(self, text):
        """Run the manual's next commands, up to the first that contains `text`, and return that one's output."""
        while True:
            command = self.pending_commands.popleft()
            output = self.run_command(command)
            if text in command:
                return output

    def read_env_file(self):
        return dict(line.split("=", 1) for line in (self.directory / ".env").read_text().splitlines())

    def read_logs(self):
        return self.run_command("docker compose --profile '*' logs --tail 30")

    def list_resources(self, kind, *options):
        """Return the names of the project's resources of a `kind`: container, volume or network."""
        label = f"label=com.docker.compose.project={PROJECT_NAME}"
        output = self.run_command(f"docker {kind} ls --format json --filter {label} {' '.join(options)}")
        resources = map(json.loads, output.splitlines())
        names = [resource.get("Names") or resource["Name"] for resource in resources]
        return sorted(name[len(PROJECT_NAME) + 1 :] for name in names)
