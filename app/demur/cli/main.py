"""The `demur` command."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from demur.cli.batch.runner import write_batch
from demur.cli.frames import save_frames
from demur.errors import DemurError, NothingReadError
from demur.exporters.dicom import adjust_options_for_dicom, write_dicom_objects
from demur.exporters.tables import format_csv, print_summary, print_tables
from demur.exporters.writers import JSON, create_writers
from demur.imaging.codecs import silence_codecs
from demur.inference.engine import Device
from demur.inputs.files import iter_source_files
from demur.processes.core_dumps import forbid_core_dumps
from demur.schemas.options import DEFAULT_TAU, OPTION_HELP, EchoViews, GroupBy, parse_options
from demur.schemas.results import Prediction
from demur.settings import read_settings

app = typer.Typer(
    help="Reads chest X-rays and echo studies, and says so when it does not know. For research use only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Models = Annotated[
    list[str] | None,
    typer.Option(
        help="A bundle, a directory of bundles, `chest` or `echo`. Repeatable (DEMUR_MODELS).",
        show_default="both shipped models",
    ),
]
DeviceChoice = Annotated[
    Device | None, typer.Option(help="Where the networks run (DEMUR_DEVICE).", show_default="auto")
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"demur {version('demur')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    silence_library_logs()
    forbid_core_dumps()


def silence_library_logs() -> None:
    """Silence the libraries whose warnings and log records quote tags and file names. For Demur's own processes."""
    silence_codecs()
    logging.getLogger("highdicom").setLevel(logging.CRITICAL)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn a `DemurError` into a message on stderr and exit status 1."""
    try:
        yield
    except NothingReadError as error:
        print_tables(Prediction(results=[], skipped=error.skipped), Console(stderr=True, soft_wrap=True))
        raise SystemExit("Error: no file could be read.") from None
    except DemurError as error:
        raise SystemExit(f"Error: {error}") from None


@app.command()
@exit_on_error()
def serve(
    host: Annotated[
        str | None, typer.Option(help="The address to listen on (DEMUR_HOST).", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on (DEMUR_PORT).", show_default="8000")] = None,
    models: Models = None,
    device: DeviceChoice = None,
    api_keys_file: Annotated[Path | None, typer.Option(help="API keys, one a line (DEMUR_API_KEYS_FILE).")] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate, to serve HTTPS (DEMUR_TLS_CERT).")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key (DEMUR_TLS_KEY).")] = None,
    records: Annotated[
        str | None,
        typer.Option(metavar="PATH|URL", help="Store each result in this SQLite file or PostgreSQL (DEMUR_RECORDS)."),
    ] = None,
    records_days: Annotated[
        int | None, typer.Option(help="Delete records after this many days (DEMUR_RECORDS_DAYS).", show_default="never")
    ] = None,
    shadow_models: Annotated[
        list[str] | None,
        typer.Option(help="A candidate that is recorded and never returned. Repeatable (DEMUR_SHADOW_MODELS)."),
    ] = None,
) -> None:
    """Serve POST /predict, and the page at /."""
    from demur.api import server

    access = {"api_keys_file": api_keys_file, "tls_cert": tls_cert, "tls_key": tls_key}
    recording = {"records": records, "records_days": records_days, "shadow_models": shadow_models}
    server.serve(read_settings(host=host, port=port, models=models, device=device, **access, **recording))


@app.command()
@exit_on_error()
def predict(
    paths: Annotated[list[Path], typer.Argument(help="Files, directories and zips.", exists=True)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the body that /predict returns.")] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print a row for each verdict.")] = False,
    output_path: Annotated[
        Path | None, typer.Option("--out", help="Write rows to this CSV file as it goes. The same command resumes.")
    ] = None,
    tau: Annotated[float, typer.Option(help=OPTION_HELP["tau"])] = DEFAULT_TAU,
    group: Annotated[GroupBy | None, typer.Option(help=OPTION_HELP["group"])] = None,
    views: Annotated[EchoViews | None, typer.Option(help=OPTION_HELP["views"])] = None,
    heat_maps: Annotated[
        bool, typer.Option("--heat-maps", help=OPTION_HELP["heat_maps"] + " Needs --json or --dicom.")
    ] = False,
    dicom: Annotated[
        Path | None, typer.Option(help="Also write a DICOM report for each study to this directory.")
    ] = None,
    models: Models = None,
    device: DeviceChoice = None,
) -> None:
    """Print the verdicts for radiographs and echo studies."""
    if as_json and csv:
        raise DemurError("Choose one of --json and --csv.")
    if output_path and (as_json or csv or dicom):
        raise DemurError("--out writes a CSV file and nothing else. Leave out --json, --csv and --dicom.")
    if heat_maps and not (as_json or dicom):
        raise DemurError("--heat-maps needs --json or --dicom.")
    options = parse_options(tau=tau, group=group, views=views, heat_maps=heat_maps)
    progress = Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    with read_settings(models=models, device=device).create_predictor() as predictor, progress:
        if output_path:
            try:
                counts = write_batch(predictor, paths, options, output_path, progress)
            except KeyboardInterrupt:
                progress.console.print(
                    f"Stopped before {output_path} was complete. The same command resumes.", markup=False
                )
                raise
        else:
            total = None if progress.disable else sum(1 for _ in iter_source_files(paths))
            files = progress.track(iter_source_files(paths), total, description="Reading")
            prediction = predictor.predict_files(files, adjust_options_for_dicom(options) if dicom else options)
    if output_path:
        print_summary(counts, output_path, Console(soft_wrap=True))
        if counts.keys() <= {""}:
            raise DemurError("no file could be read.")
        return
    if as_json:
        typer.echo(create_writers()[JSON].write(prediction, options).body)
    elif csv:
        sys.stdout.write(format_csv(prediction.rows()))
    else:
        print_tables(prediction, Console(soft_wrap=True))
    if dicom:
        typer.echo(f"DICOM files written to {dicom}: {len(write_dicom_objects(prediction, dicom))}", err=True)


app.command("frames")(exit_on_error()(save_frames))
