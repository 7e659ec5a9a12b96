# Build from the repository's root. The targets are `postgresql` and, by default, `foundationdb`.

# Debian 12 or later, or Ubuntu 24.04 or later.
ARG BASE_IMAGE=debian:bookworm-slim
ARG FDB_IMAGE=foundationdb/foundationdb:7.3.69

FROM ${BASE_IMAGE} AS runtime
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates fuse3 liburing2 python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 7400 emberfs \
    && useradd --uid 7400 --gid 7400 --no-create-home --shell /usr/sbin/nologin emberfs \
    && install -d -o emberfs -g emberfs -m 700 /var/lib/emberfs \
    && mkdir /mnt/ember
ENV PATH=/opt/emberfs/bin:$PATH
# Process 1 is immune to the alarm with which a service ends itself on a stuck disk.
ENTRYPOINT ["tini", "--"]
CMD ["emberfs", "--help"]

FROM runtime AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        gcc libc6-dev libfuse3-dev liburing-dev pkg-config python3-dev python3-venv \
    && python3 -m venv /opt/emberfs
WORKDIR /source
# The dependencies go first, so that a change to the sources does not fetch them again.
COPY pyproject.toml ./
RUN python3 -c 'import tomllib; \
project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
print(*project["dependencies"], *project["optional-dependencies"]["postgresql"], sep="\n")' \
        >/tmp/requirements \
    && pip install --no-cache-dir --requirement /tmp/requirements
COPY LICENSE MANIFEST.in README.md setup.py ./
COPY proto proto
COPY src src
RUN pip install --no-cache-dir --no-deps . && python3 -c 'import emberfs.fuse._libfuse'

FROM runtime AS postgresql
COPY --from=build /opt/emberfs /opt/emberfs
COPY deploy/container /opt/emberfs/bin
# A checkout under a strict umask would hide them from the services' user.
RUN chmod 755 /opt/emberfs/bin/emberfs-*
USER emberfs

# After that target, since the classic builder runs every stage before the one that it is asked for.
FROM ${FDB_IMAGE} AS foundationdb-server

# The library and the binding both follow the server's image, so they cannot differ from it.
FROM postgresql AS foundationdb
USER root
COPY --from=foundationdb-server /usr/lib/libfdb_c.so /var/fdb/version /usr/lib/
RUN release=$(cut -d . -f 1,2 /usr/lib/version) \
    && rm /usr/lib/version \
    && pip install --no-cache-dir "foundationdb==$release.*" \
    && python3 -c 'from emberfs.kv.foundationdb import load_binding; load_binding()'
USER emberfs
