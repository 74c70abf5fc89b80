"""Compiles the shipped chest network once per process and configuration, because each compilation takes a second."""

from functools import cache

from demur.bundles.loading import load_bundle
from demur.inference.graphs import create_core

_compiled_models = {}


@cache
def read_shipped_network():
    return load_bundle("chest").model


class CachingCore:
    """The OpenVINO core of one engine. Engines share a compiled model, but each creates its own infer requests."""

    def __init__(self):
        self._core = create_core()
        self._is_shipped_network = False

    def __getattr__(self, name):
        return getattr(self._core, name)

    def read_model(self, model):
        self._is_shipped_network = model == read_shipped_network()
        return self._core.read_model(model)

    def compile_model(self, network, device, config):
        if not self._is_shipped_network:
            return self._core.compile_model(network, device, config)
        ports = [(frozenset(port.names), str(port.partial_shape)) for port in (*network.inputs, *network.outputs)]
        key = (*ports, *config.items())
        if key not in _compiled_models:
            _compiled_models[key] = self._core.compile_model(network, device, config)
        return _compiled_models[key]
