"""The service settings. A command-line option takes precedence over its DEMUR_* variable."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import Field, FilePath, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from demur.errors import DemurError
from demur.inference.engine import Device
from demur.predictor import Predictor
from demur.records import DEFAULT_SAMPLE_FRACTION


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DEMUR_", env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    models: Annotated[list[str], NoDecode] = []
    device: Device = Device.AUTO
    f32: bool = False
    urgent_findings: str | None = None  # validated by the Predictor, which knows the models' findings
    accession_system: str | None = None  # for FHIR
    api_keys: SecretStr = SecretStr("")
    api_keys_file: FilePath | None = None
    predict_keys: SecretStr = SecretStr("")
    predict_keys_file: FilePath | None = None
    allow_no_key: bool = False
    allowed_hosts: Annotated[list[str], NoDecode] = []
    metrics_port: int | None = Field(default=None, gt=0, le=65535)
    metrics_keys: SecretStr = SecretStr("")
    metrics_keys_file: FilePath | None = None
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None
    max_body_mb: int = Field(default=2000, gt=0)
    max_requests: int = Field(default=64, gt=0)
    decoders: int | None = Field(default=None, ge=2)
    keep_alive_s: int = Field(default=75, gt=0)  # load balancers keep an idle connection for 60 s
    upload_timeout_s: float = Field(default=30, gt=0)
    decoding_timeout_s: float = Field(default=30, gt=0)
    request_timeout_s: float = Field(default=1800, gt=0)
    records: str | None = Field(default=None, min_length=1, repr=False)  # a URL may hold a password
    records_key: SecretStr | None = None
    records_days: int | None = Field(default=None, gt=0, le=100_000)
    records_sample: float = Field(default=DEFAULT_SAMPLE_FRACTION, ge=0, le=1)
    shadow_models: Annotated[list[str], NoDecode] = []
    shadow_queue_mb: int = Field(default=1000, gt=0)

    @field_validator("models", "shadow_models", mode="before")
    @classmethod
    def _split_models(cls, value: str | list[str]) -> list[str]:
        return list(filter(None, value.split(os.pathsep))) if isinstance(value, str) else value

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split_hosts(cls, value: str | list[str]) -> list[str]:
        hosts = value.lower().replace(",", " ").split() if isinstance(value, str) else value
        if not all(re.fullmatch(r"([\w.-]+|\[[0-9a-f:]+\])(:\d+)?", host) for host in hosts):
            raise ValueError("give names such as demur.example or demur.example:8443, with no scheme or wildcard")
        return hosts

    @field_validator("accession_system")
    @classmethod
    def _validate_accession_system(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"(https?://|urn:)[^\s|]+", value := value.strip()):
            raise ValueError("give a URI such as https://hospital.example/accession or urn:oid:1.2.3")
        return value

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb * 1_000_000

    def create_predictor(self, **changes: Any) -> Predictor:
        return Predictor(**self.get_predictor_arguments() | changes)

    def get_predictor_arguments(self) -> dict[str, Any]:
        return self.model_dump(include={"models", "device", "f32", "decoding_timeout_s", "decoders", "urgent_findings"})

    def read_keys(self, kind: Literal["api", "predict", "metrics"] = "api") -> list[str]:
        """Return the keys of `kind`. A source with no valid key is an error: it would leave the service open."""
        value = getattr(self, f"{kind}_keys").get_secret_value()
        file = getattr(self, f"{kind}_keys_file")
        sources = {f"DEMUR_{kind.upper()}_KEYS": value} if value else {}
        if file:
            try:
                sources[str(file)] = file.read_text("utf-8-sig", errors="replace")
            except OSError as error:
                raise DemurError(f"{file} cannot be read: {error.strerror}.") from error
        keys = []
        for source, text in sources.items():
            # Comment lines are removed first, so that their words do not become keys.
            source_keys = [key.strip() for key in re.split("[,\n]", re.sub(r"(?m)^\s*#.*", "", text)) if key.strip()]
            if not source_keys or not all(re.fullmatch("[!-~]+", key) for key in source_keys):
                raise DemurError(f"{source} must hold keys of ASCII without spaces, separated by commas or lines.")
            keys += source_keys
        return keys


def read_settings(**options: object) -> Settings:
    """Return settings from `options` and the environment. Options that are None are ignored."""
    try:
        return Settings(**{name: value for name, value in options.items() if value is not None})  # type: ignore[arg-type]
    except ValidationError as error:
        first_error = error.errors()[0]
        name = str(first_error["loc"][0])
        raise DemurError(f"The setting {name} (DEMUR_{name.upper()}) is wrong: {first_error['msg']}.") from None
