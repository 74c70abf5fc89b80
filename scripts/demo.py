"""`make run`: starts the service, sends a real radiograph and a simulated echo study, and keeps serving."""

import io
import subprocess
import sys
import tempfile
import time
import urllib.request
import zipfile
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from rich.console import Console

from demur import Prediction
from demur.exporters.tables import print_tables
from demur.settings import read_settings
from demur_training.echo.simulator.studies import simulate_studies

# The service is local, so proxy environment variables must not apply.
_DIRECT_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def build_sample_archive() -> bytes:
    """Return a zip archive with one public radiograph and one simulated echo study."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive, tempfile.TemporaryDirectory() as directory:
        archive.writestr("RG1.dcm", files("data_store").joinpath("data/RG1_J2KI.dcm").read_bytes())
        simulate_studies(Path(directory), studies=1, seed=7)
        for clip in sorted(Path(directory).glob("*/*.dcm")):
            archive.write(clip, f"echo/{clip.name}")
    return stream.getvalue()


def wait_until_ready(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        with suppress(OSError), _DIRECT_OPENER.open(f"{url}/readyz", timeout=5):
            return
        time.sleep(0.2)
    raise SystemExit("The service did not start; its message is above.")


def main() -> None:
    url = f"http://127.0.0.1:{read_settings().port}"
    console = Console(soft_wrap=True)
    with subprocess.Popen([Path(sys.executable).with_name("demur"), "serve", "--host", "127.0.0.1"]) as server:
        try:
            body = build_sample_archive()
            wait_until_ready(server, url)
            with _DIRECT_OPENER.open(f"{url}/predict", body) as response:
                console.print()
                print_tables(Prediction.model_validate_json(response.read()), console)
            console.print(f"Serving until Ctrl-C. Try: curl --data-binary @chest.dcm {url}/predict")
            server.wait()
        except KeyboardInterrupt:
            pass
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
