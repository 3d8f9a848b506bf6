# From the root of a checkout, with cpu, cuda, tpu or serve for the target:
#   docker build -f launch/Dockerfile --target cpu -t recjax:cpu .
# docs/launching.md has the `docker run` line of each.

FROM python:3.13-slim AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM python:3.13-slim AS base
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
COPY --from=wheel /wheel /wheel
WORKDIR /workspace
ENTRYPOINT ["recjax"]

# JAX's CUDA wheels bring CUDA itself, and the host brings the driver.
FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install "$(echo /wheel/*.whl)[all,cuda]"

FROM base AS tpu
RUN pip install "$(echo /wheel/*.whl)[all,tpu]"

# docs/server.md has its `docker run` line. A container's loopback is out of reach from outside.
FROM base AS serve
RUN pip install "$(echo /wheel/*.whl)[serve,faiss,redis,rocksdb]" && useradd --create-home recjax
USER recjax
EXPOSE 8080
ENTRYPOINT ["recjax", "serve", "--host=0.0.0.0"]

# Last, so that it is the default.
FROM base AS cpu
RUN pip install "$(echo /wheel/*.whl)[all]"
