# One image for the server and the sites:  docker build -t fedshift:local .
# docs/guides/image.md explains the arguments.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

USER root
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/*

# A new volume takes the owner and mode of its mount point. So any user can write to /state, and the demo's to /demo.
RUN mkdir -p /state /demo/server \
    && for site in a b c; do mkdir -p /demo/sites/site-$site /demo/data/site-$site; done \
    && chown -R 1000:1000 /demo \
    && chmod 1777 /state
WORKDIR /state
CMD ["fedshift", "--help"]

# From the largest layer to the smallest, so that an edit of the source repeats only the last.
ARG TORCH="torch==2.16.0 torchvision==0.29.2"
ARG TORCH_INDEX=""
RUN python3 -m pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} $TORCH

COPY docker/requirements.txt /opt/requirements.txt
RUN python3 -m pip install --requirement /opt/requirements.txt

COPY . /opt/source
RUN python3 -m pip install --no-deps --no-build-isolation /opt/source

# Python imports nothing from /state, where a run may have left files.
ENV HOME=/state USER=fedshift PYTHONUNBUFFERED=1 PYTHONNOUSERSITE=1 PYTHONSAFEPATH=1
USER 1000:1000
