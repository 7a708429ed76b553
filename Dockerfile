# One image for the planner, the agent and the webhook.

# nvidia-ctk writes CDI specs. NVIDIA's MIG manager gets it the same way.
FROM golang:1-trixie AS toolkit
ARG TOOLKIT_VERSION=v1.20.1
# Lazy binding: its NVML symbols exist only once it has loaded the node's driver.
RUN go install -ldflags "-s -w -extldflags=-Wl,-z,lazy" \
    "github.com/NVIDIA/nvidia-container-toolkit/cmd/nvidia-ctk@${TOOLKIT_VERSION}"

FROM python:3.11-slim-trixie AS build
ENV PIP_NO_CACHE_DIR=1
# Only what the lock names by its hash is downloaded, the build backend too.
COPY requirements /source/requirements
RUN python -m venv /opt/reslice \
    && /opt/reslice/bin/pip install --require-hashes -r /source/requirements/runtime.txt
RUN python -m venv /opt/build \
    && /opt/build/bin/pip install --require-hashes -r /source/requirements/build.txt
COPY . /source
RUN /opt/build/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /opt/build /source \
    && /opt/reslice/bin/pip install --no-index /opt/build/reslice-*.whl

FROM python:3.11-slim-trixie
COPY --from=toolkit /go/bin/nvidia-ctk /usr/local/bin/
COPY --from=build /opt/reslice /opt/reslice
ENV PATH=/opt/reslice/bin:$PATH
# Extra groups would raise the CDI spec to version 0.7.0, which older runtimes reject whole.
ENV NVIDIA_CTK_CDI_GENERATE_FEATURE_FLAGS=no-additional-gids-for-device-nodes
RUN useradd --uid 65532 --no-create-home --no-log-init reslice \
    && nvidia-ctk --version \
    && reslice --help >/dev/null
USER 65532
ENTRYPOINT ["reslice"]
