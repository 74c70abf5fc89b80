"""Importing `demur` must change no process-wide setting, except to disable telemetry."""

import json
import subprocess
import sys

SCRIPT = """
import importlib, json, logging, os, pkgutil, resource, signal, sys, threading, warnings

def get_settings():
    loggers = [logging.root, *map(logging.getLogger, ["pydicom", "PIL", "python_multipart.multipart", "uvicorn"])]
    return {
        **os.environ,
        **{logger.name: (logger.disabled, logger.level, logger.propagate, len(logger.handlers)) for logger in loggers},
        "warnings": (repr(warnings.filters), warnings.showwarning.__module__),
        "signals": [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)],
        "core dumps": resource.getrlimit(resource.RLIMIT_CORE),
        "threads": threading.active_count(),
        "hooks": repr((sys.excepthook, threading.excepthook)),
        "OpenCV": (cv2.utils.logging.getLogLevel(), cv2.getNumThreads()),
        "Pillow": (PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES),
        "pydicom": (pydicom.config.settings.reading_validation_mode, pydicom.config.settings.writing_validation_mode),
    }

sys.modules["openvino_telemetry"] = None
import cv2, fastapi, highdicom, httpx, openvino, PIL.Image, PIL.ImageFile, pydicom, uvicorn  # exclude their effects

before = get_settings()
import demur
for module in pkgutil.walk_packages(demur.__path__, "demur."):
    importlib.import_module(module.name)
print(json.dumps([name for name, value in get_settings().items() if before.get(name) != value]))
"""


def test_importing_every_module_changes_no_process_setting():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    assert set(json.loads(output)) <= {"ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY"}
