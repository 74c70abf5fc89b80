"""LitServe, with the shipped chest network on ONNX Runtime and pydicom's decoding. Arguments: PORT DEVICE WORKERS."""

import sys

import cv2
import litserve
import numpy as np
import pydicom

from demur.bundles.loading import load_bundle
from demur.inference.cores import count_available_cores


class ChestAPI(litserve.LitAPI):
    def __init__(self, threads):
        super().__init__()
        self.threads = threads

    def setup(self, device):
        import onnxruntime  # after demur, which disables its telemetry

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        provider = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
        bundle = load_bundle("chest")
        self.session = onnxruntime.InferenceSession(bundle.model, options, [provider])
        self.shape = bundle.card.network.preparation.input_shape

    def decode_request(self, request):
        pixels = pydicom.dcmread(request["file"].file).pixel_array.astype(np.float32)
        square = cv2.resize(pixels, self.shape, interpolation=cv2.INTER_AREA)
        return cv2.normalize(square, None, 0, 255, cv2.NORM_MINMAX)[None, None]

    def predict(self, pixels):
        return self.session.run(["logits"], {"pixels": pixels})[0]

    def encode_response(self, logits):
        return {"logits": logits.tolist()}


if __name__ == "__main__":
    port = int(sys.argv[1])
    device = sys.argv[2]
    workers = int(sys.argv[3])
    api = ChestAPI(count_available_cores() // workers)
    server = litserve.LitServer(api, accelerator=device, devices=1, workers_per_device=workers, timeout=False)
    server.run("127.0.0.1", port, num_api_servers=1, log_level="warning", generate_client_file=False)
