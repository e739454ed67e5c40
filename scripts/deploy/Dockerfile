# From the project's root: docker build -f scripts/deploy/Dockerfile -t ovms-py .
# docs/deployment.md shows how to pass a GPU or an NPU through.

FROM ubuntu:24.04 AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
COPY pyproject.toml README.md /source/
COPY ovms_py /source/ovms_py
COPY io_processing /source/io_processing
# EXTRAS=[speech,export] builds the exporter in. Otherwise the first conversion sets it up in /opt/cache.
ARG EXTRAS="[speech]"
RUN python3 -m venv /opt/ovms-py && /opt/ovms-py/bin/pip install --no-cache-dir "/source${EXTRAS}"
# The voice detector, so that a Whisper whose folder lacks it is served without a network.
RUN /opt/ovms-py/bin/pip install --no-cache-dir --no-deps silero_vad==6.3

FROM ubuntu:24.04
# Ubuntu packages a GPU driver but none for the NPU. Intel's .deb files in scripts/deploy/drivers/ are installed too.
RUN --mount=type=bind,source=scripts/deploy,target=/deploy \
    apt-get update \
    && apt-get install -y --no-install-recommends \
        python3 ca-certificates ocl-icd-libopencl1 intel-opencl-icd libze1 libtbb12 \
    && find /deploy -name '*.deb' -exec apt-get install -y --no-install-recommends {} + \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 5000 --create-home ovms \
    && install -d -o ovms /models /opt/cache
COPY --from=build /opt/ovms-py /opt/ovms-py
ENV PATH=/opt/ovms-py/bin:$PATH OVMS_MODEL_REPOSITORY_PATH=/models HF_HOME=/tmp/hub XDG_CACHE_HOME=/opt/cache
USER ovms
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python3", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8000/v2/health/ready', timeout=5)"]
# In a container, the published port decides who can connect.
ENTRYPOINT ["ovms-py", "--rest_bind_address", "0.0.0.0"]
