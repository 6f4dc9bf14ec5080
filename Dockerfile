# Three images, by --target: gateway, cpu and cuda. docs/containers.md says how to run them.

FROM python:3.11-slim AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY protocol protocol
COPY client client
COPY worker worker
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM python:3.11-slim AS base
COPY scripts/constraints.txt /etc/denoised/constraints.txt
ENV PIP_CONSTRAINT=/etc/denoised/constraints.txt PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
RUN useradd --uid 10001 --create-home denoised
WORKDIR /home/denoised
ENTRYPOINT ["denoised"]

# No torch. It also has the commands that need no model, such as `status`.
FROM base AS gateway
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[gateway]"
# Uploaded files go here. A new volume takes this folder's owner.
RUN install --directory --owner denoised /data
ENV DENOISED_DATA_DIR=/data
# On this address it starts only with DENOISED_API_KEY or DENOISED_NO_AUTH.
ENV DENOISED_HOST=0.0.0.0
EXPOSE 8000 8033
USER 10001
CMD ["gateway"]

FROM base AS worker-base
# The CPU kernels and Triton both compile on the first start.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner denoised /cache
ENV XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton
ENV DENOISED_METRICS_HOST=0.0.0.0 DENOISED_METRICS_PORT=9464
EXPOSE 9464

# In both, torch has a layer of its own, which a change to our source leaves alone.
FROM worker-base AS cpu
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[worker]"
# Otherwise a worker stops on a host that has a GPU, which this build of torch cannot use.
ENV DENOISED_DEVICE=cpu
USER 10001
CMD ["worker"]

# PyPI's torch brings the CUDA libraries. The container runtime brings the driver and nvidia-smi.
FROM worker-base AS cuda
RUN pip install torch
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(echo /wheel/*.whl)[worker]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
CMD ["worker", "--gpus", "all"]
