# Stands in for the official image `foundationdb/foundationdb`: its user, paths and variables.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && groupadd --gid 4059 fdb \
    && useradd --uid 4059 --gid 4059 --no-create-home fdb \
    && install -d -o fdb -g fdb /var/fdb /var/fdb/logs
# The test puts the installed programs and library there.
COPY usr /usr
COPY version /var/fdb/version
COPY foundationdb-entry /var/fdb/scripts/fdb.bash
ENV FDB_PORT=4500 FDB_CLUSTER_FILE=/var/fdb/fdb.cluster FDB_PROCESS_CLASS=unset
VOLUME /var/fdb/data
ENTRYPOINT ["/usr/bin/tini", "-g", "--", "/var/fdb/scripts/fdb.bash"]
