# Any Debian-based image with Python 3.11 or later and its venv module.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ONLY_BINARY=:all:
WORKDIR /src
COPY requirements/ requirements/
RUN python3 -m venv /opt/epp && /opt/epp/bin/pip install --quiet --require-hashes -r requirements/runtime.txt
# The build backend is pinned by hash too, and stays out of the image.
RUN awk '/^[a-z]/ { keep = /^(hatchling|packaging|pathspec|pluggy|tomlkit|trove-classifiers)==/ } keep' \
        requirements/dev.txt > backend.txt \
    && /opt/epp/bin/pip install --quiet --require-hashes --target /backend -r backend.txt
COPY pyproject.toml README.md LICENSE ./
COPY src/ src/
RUN PYTHONPATH=/backend /opt/epp/bin/pip install --quiet --no-deps --no-build-isolation .

FROM ${BASE}
# The fast transport loads this library.
RUN apt-get update -qq \
    && apt-get install -qq --no-install-recommends libnghttp2-14 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/epp /opt/epp
# Installers that give a command expect the picker where llm-d's image or GIE's has it.
RUN mkdir -p /app && ln -s /opt/epp/bin/epp /app/epp && ln -s /opt/epp/bin/epp /epp
ENV PATH=/opt/epp/bin:$PATH PYTHONUNBUFFERED=1
# A number, so that runAsNonRoot can be verified.
USER 65532:65532
# Upstream's 0.5 chart names its config by a path relative to the root.
WORKDIR /
EXPOSE 9002 9003 9090
ENTRYPOINT ["/opt/epp/bin/epp"]
