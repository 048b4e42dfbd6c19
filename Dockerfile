# One image for the control plane, Ray's head and its workers, which must agree on every version.
# torch brings its own CUDA libraries, and the node's container runtime adds the driver.
FROM python:3.11-slim-bookworm

# torch.compile needs a compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore

# An index of another CUDA build of torch. The default build is for CUDA 13, and needs driver 580 or later.
ARG TORCH_INDEX=

# The dependencies are gigabytes and seldom change, so they get a layer of their own.
COPY pyproject.toml constraints.txt /opt/shoal/
WORKDIR /opt/shoal
RUN python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        > requirements.txt \
    && pip install --constraint constraints.txt --requirement requirements.txt \
        ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"}

RUN --mount=target=/source pip install --no-deps /source

# The home is the root group's too, for clusters that choose the user's id themselves.
RUN useradd --uid 1000 --create-home shoal && chgrp 0 /home/shoal && chmod g=u /home/shoal
USER 1000:1000
WORKDIR /home/shoal

# GKE mounts the driver under /usr/local/nvidia.
ENV HOME=/home/shoal \
    USER=shoal \
    PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    SHOAL_HTTP_HOST=0.0.0.0

EXPOSE 8470
CMD ["shoal", "serve"]
