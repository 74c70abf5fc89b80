"""Prints the requirements in ./pyproject.toml, with those of the extras named in the argument, such as "a,[b]"."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
requirements = set(project["dependencies"])
for extra in re.findall(r"[\w-]+", sys.argv[1]):
    requirements.update(project["optional-dependencies"][extra])
print(*sorted(requirements), sep="\n")
