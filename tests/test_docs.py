"""Checks the manual: links resolve, documented options exist, and examples run."""

import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

from demur.cli.main import app
from demur_training.cli.main import app as training_app
from tests.programs import ROOT, find_program
from tests.records import toy
from tests.samples import encode_video, make_cine_frames, make_simulated_clip, make_workbook, make_zip
from tests.servers import BIN, run_demur_train, run_server

PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
ADDRESS = "http://127.0.0.1:8000"
STUDY_COUNT = 40
# The deployment, training and importer tests cover these commands on smaller inputs.
SKIPPED_COMMANDS = re.compile(r"make |docker |dcmsend|ORTHANC|\$?web|\[--|\.pem|panecho")


def find_code_blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def split_commands(block):
    return [re.sub(r"\s+#.*", "", line) for line in block.replace("\\\n", " ").splitlines()]


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_to_a_file_and_a_heading():
    links = [
        (path.name, path.parent / (file or path.name), anchor)
        for path in PAGES.values()
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text())
    ]
    assert len(links) > 100
    assert [link for link in links if not link[1].exists() or (link[2] and link[2] not in list_anchors(link[1]))] == []


def test_documented_command_options_exist():
    programs = {"demur": get_command(app), "demur-train": get_command(training_app)}
    documented = [
        line
        for page in PAGES
        for kind, block in find_code_blocks(page)
        if kind == "sh"
        for line in split_commands(block)
    ]
    documented = [match[1].split() for line in documented if (match := re.match(r"(?:\w+=\S+ )*(demur.*)", line))]
    assert len(documented) > 30
    for words in documented:
        command = programs[words[0]]
        for word in words[1:]:
            if not hasattr(command, "commands") or word.startswith("-"):
                break
            command = command.commands[word]
        known_options = {name for parameter in command.params for name in (*parameter.opts, *parameter.secondary_opts)}
        assert set(re.findall(r"--[a-z][a-z0-9-]*", " ".join(words))) <= known_options, words


@pytest.fixture
def study_batches(tmp_path, monkeypatch):
    """Create the files that the examples name, with a small model as `chest`. Returns two batches of studies."""
    rng = np.random.default_rng(0)
    true_labels = rng.integers(2, size=(2 * STUDY_COUNT, 2))
    scores = 8 * true_labels - 4 + rng.normal(size=true_labels.shape)
    radiographs = [
        toy.make_toy_radiograph(index, *logits, SeriesInstanceUID=f"1.2.5.{index}")
        for index, logits in enumerate(scores)
    ]
    for index, radiograph in enumerate(radiographs):
        (directory := tmp_path / ("export" if index < STUDY_COUNT else "later")).mkdir(exist_ok=True)
        (directory / str(index)).write_bytes(radiograph)
    rows = [[f"A{index}", *(["No", "Yes"][label] for label in labels)] for index, labels in enumerate(true_labels)]
    sheet = make_workbook([["Accession No.", "Edema", "Effusion"], *rows])
    files = {
        "chest.dcm": radiographs[17],
        "study.zip": make_zip({"1": radiographs[0]}),
        "exam.zip": make_zip({"1": make_simulated_clip()}),
    }
    for name, data in (files | {"audit.xlsx": sheet, "later.xlsx": sheet}).items():
        (tmp_path / name).write_bytes(data)
    for name in ("1.mp4", "2.mp4"):
        encode_video(make_cine_frames(), tmp_path / name)
    toy.write_toy(tmp_path / "chest")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "no_proxy": "*"})
    os.environ["DEMUR_MODELS"] = "chest:echo"
    return [radiographs[:STUDY_COUNT], radiographs[STUDY_COUNT:]]


class ExampleRunner:
    """Runs the examples of one page. Each server that it starts is sent one batch of studies."""

    def __init__(self, stack, studies):
        self.stack = stack
        self.studies = studies
        self.server = None

    def serve(self, *options):
        self.stack.close()
        self.server = self.stack.enter_context(run_server(*options, env=os.environ))
        self.server.headers["X-API-Key"] = os.environ.get("DEMUR_API_KEYS", "none")
        toy.post_files(self.server, *self.studies.pop(0))

    def replace_address(self, text):
        if ADDRESS in text and not self.server:
            self.serve()
        return text.replace(ADDRESS, str(self.server.base_url)) if self.server else text

    def run_command(self, line):
        if line.startswith("demur serve"):
            self.serve(*shlex.split(line)[2:])
        elif line.startswith("demur-train"):
            run_demur_train(*shlex.split(line)[1:])
        else:
            line = self.replace_address(line).replace("curl ", f"{find_program('curl')} --fail-with-body ")
            process = subprocess.run(["bash", "-c", f"{line} && env >.env"], capture_output=True, env=os.environ)
            assert process.returncode == 0, (line, process.stdout, process.stderr)
            os.environ.update(re.findall(r"^(DEMUR_\w+)=(.*)", Path(".env").read_text(), re.MULTILINE))


@pytest.mark.parametrize("page", ["README.md", "api.md", "batches.md", "validation.md", "records.md", "pacs.md"])
def test_documented_examples_run_in_order(page, study_batches):
    command_count = 0
    with ExitStack() as stack:
        runner = ExampleRunner(stack, study_batches)
        for kind, block in find_code_blocks(page):
            if kind == "python":
                exec(runner.replace_address(block), {})
                continue
            for line in split_commands(block):
                if not SKIPPED_COMMANDS.search(line):
                    runner.run_command(line)
                    command_count += 1
    assert command_count > 0
