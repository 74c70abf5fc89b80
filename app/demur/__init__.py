"""Demur reads chest X-rays and echo studies, and says so when it does not know."""

from demur import telemetry

telemetry.disable_telemetry()

from demur.client import Client
from demur.errors import BundleError, Code, DemurError, DeviceError, InputError, NothingReadError, RequestError
from demur.predictor import Predictor
from demur.schemas.results import (
    ChestResult,
    Decision,
    EchoResult,
    Flag,
    Prediction,
    Priority,
    Reason,
    Triage,
    TriageDecision,
    Verdict,
)

__all__ = [
    "BundleError",
    "ChestResult",
    "Client",
    "Code",
    "Decision",
    "DemurError",
    "DeviceError",
    "EchoResult",
    "Flag",
    "InputError",
    "NothingReadError",
    "Prediction",
    "Predictor",
    "Priority",
    "Reason",
    "RequestError",
    "Triage",
    "TriageDecision",
    "Verdict",
]
