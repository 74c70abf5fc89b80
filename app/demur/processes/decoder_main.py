"""The entry point of a decoder process."""

import signal

from demur.errors import InputError
from demur.imaging.codecs import load_codecs, silence_codecs
from demur.imaging.reader import DecodedImage, read_image
from demur.processes.child import serve_requests
from demur.processes.decoder_pool import DecodeRequest


def main() -> None:
    # A service manager sends SIGTERM to every process, and the server needs this one to finish its open requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    silence_codecs()
    load_codecs()
    serve_requests(_decode_file, expected_error=InputError)


def _decode_file(request: DecodeRequest, payloads: list[bytes]) -> DecodedImage:
    (data,) = payloads
    return read_image(data, *request.preprocessing_configs, min_side_px=request.min_side_px)


if __name__ == "__main__":
    main()
