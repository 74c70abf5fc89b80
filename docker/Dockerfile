FROM python:3.14-slim-bookworm AS base
RUN apt-get update && apt-get upgrade --yes && rm -rf /var/lib/apt/lists/*


# A stage of its own, so that the dependency layers stay cached until a requirement changes.
FROM base AS requirements
COPY pyproject.toml docker/list_requirements.py /
# "[gpu]" adds ONNX Runtime and the CUDA libraries. The host supplies only the driver.
# PostgreSQL's client is in every image, so that enabling records needs no new build.
ARG EXTRAS=""
RUN python3 list_requirements.py "postgres,${EXTRAS}" >service.txt \
    && python3 list_requirements.py "postgres,validate,${EXTRAS}" >validate.txt


FROM base AS dependencies
# highdicom requires pyjpegls, which has no wheel for Python 3.14. The compiler stays in this stage.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY docker/constraints.txt /
COPY --from=requirements /service.txt /
RUN python3 -m venv --without-pip /opt/demur \
    && pip --python /opt/demur/bin/python install --no-cache-dir --constraint constraints.txt --requirement service.txt


FROM base AS wheel
COPY pyproject.toml README.md LICENSE /source/
COPY models /source/models
COPY training /source/training
COPY app /source/app
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source


FROM debian:12.11-slim AS orthanc
RUN apt-get update \
    && apt-get upgrade --yes \
    && apt-get install --yes --no-install-recommends orthanc orthanc-dicomweb orthanc-python \
    && rm -rf /var/lib/apt/lists/* /etc/orthanc/* \
    && install --directory --owner 10001 /var/lib/pacs
COPY docker/orthanc/ /etc/orthanc/
USER 10001:10001
EXPOSE 4242 8042
HEALTHCHECK --interval=30s --start-period=30s CMD ["echoscu", "127.0.0.1", "4242"]
CMD ["sh", "-c", ": ${ORTHANC_PASSWORD:?must be set: Orthanc shows patient data} && exec /usr/sbin/Orthanc /etc/orthanc/"]


FROM base AS monitoring-setup
RUN install --directory --owner 10001 /monitoring
COPY docker/setup_monitoring.py /opt/
USER 10001:10001
CMD ["python3", "-I", "/opt/setup_monitoring.py", "/monitoring"]


FROM base AS runtime
COPY --from=dependencies /opt/demur /opt/demur
# A new volume takes its owner from the image.
RUN install --directory --owner 10001 --group 10001 --mode 700 /records /results


# `demur-train evaluate` and `calibrate`, which need no torch.
FROM runtime AS validate
COPY docker/constraints.txt /tmp/
COPY --from=requirements /validate.txt /tmp/
RUN pip --python /opt/demur/bin/python install --no-cache-dir \
    --constraint /tmp/constraints.txt --requirement /tmp/validate.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip --python /opt/demur/bin/python install --no-cache-dir --no-deps /wheel/*.whl
ENV PATH=/opt/demur/bin:$PATH MPLCONFIGDIR=/tmp
USER 10001:10001
WORKDIR /results
ENTRYPOINT ["demur-train"]


# Last, so that it is the default target.
FROM runtime AS demur
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip --python /opt/demur/bin/python install --no-cache-dir --no-deps /wheel/*.whl
COPY docker/entrypoint.py docker/healthcheck.py /opt/demur/
ENV PATH=/opt/demur/bin:$PATH DEMUR_HOST=0.0.0.0
# GKE mounts the NVIDIA driver here, and does not add it to the library path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=15s --start-period=120s CMD ["python", "-I", "/opt/demur/healthcheck.py"]
ENTRYPOINT ["python", "-I", "/opt/demur/entrypoint.py"]
CMD ["serve"]
