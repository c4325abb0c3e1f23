# One image for the server and the sites:  docker build -t fedshift:local .
# BASE_IMAGE must be Debian or Ubuntu, with pip and Python 3.11 or newer. PyTorch's wheels bring CUDA with them.
ARG BASE_IMAGE=python:3.12-slim-bookworm
FROM ${BASE_IMAGE}

USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/*
COPY . /tmp/source
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir "/tmp/source[data]" && rm -rf /tmp/source

# A new volume takes the mode of its mount point, so whichever user owns the bundle can write to it.
RUN for site in a b c; do folders="$folders /demo/sites/site-$site /demo/data/site-$site"; done \
    && mkdir -p /state /demo/server $folders \
    && chown -R 1000:1000 /demo && chmod 1777 /state
USER 1000:1000
ENV HOME=/state USER=fedshift PYTHONUNBUFFERED=1
WORKDIR /state
CMD ["fedshift", "--help"]
