"""Parallel, ordered maps over a data set's files."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.progress import track

from demur.errors import DataError, InputError
from demur.inference.cores import count_available_cores

_BUFFER_SIZE = 256


def map_in_parallel[Item, Output](
    items: Sequence[Item], function: Callable[[Item], Output], description: str
) -> Iterator[Output]:
    """Yield `function` of each item in order, computed in threads under a progress bar."""
    with ThreadPoolExecutor(min(2 * count_available_cores(), 16)) as pool:
        results = pool.map(function, items, buffersize=_BUFFER_SIZE)
        yield from track(results, description, total=len(items), console=Console(stderr=True), transient=True)


def map_files[Output](files: Sequence[str], read: Callable[[bytes], Output], description: str) -> Iterator[Output]:
    """Yield `read` of each file's bytes in order. At the end, raises one `DataError` that lists all failed files."""

    def try_read(file: str) -> tuple[Output] | str:
        try:
            return (read(Path(file).read_bytes()),)
        except OSError as error:
            return f"{file}: {error.strerror}."
        except InputError as error:
            return f"{file}: {error.detail}"

    errors = []
    for outcome in map_in_parallel(files, try_read, description):
        if isinstance(outcome, str):
            errors.append(outcome)
        else:
            yield outcome[0]
    if errors:
        raise DataError(f"{len(errors)} of {len(files)} files cannot be used:\n" + "\n".join(errors))
