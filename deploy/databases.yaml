# What compose.yaml's `database` extends. `emberfs-init` gives the volumes to these users, and
# `nocopy` keeps Docker from giving them back to the image's.

services:
  foundationdb:
    image: ${EMBERFS_FDB_IMAGE:-foundationdb/foundationdb:7.3.69}
    user: "4059:4059"
    environment:
      # The image would write the container's address, which changes.
      FDB_CLUSTER_FILE_CONTENTS: emberfs:emberfs@database:4500
    # The image's own entry script starts a server but makes no database, and its fdb_single.bash
    # makes one of the `memory` kind, which holds about a gigabyte.
    entrypoint:
      - /usr/bin/tini
      - -g
      - --
      - bash
      - -c
      - |
        configure() {
          until sleep 1 && fdbcli --no-status --timeout 60 --exec 'configure new single ssd' 2>&1 |
            grep -E 'Database (created|already exists)'; do :; done
          touch /var/fdb/data/configured && sync /var/fdb/data
        }
        [ -e /var/fdb/data/configured ] || configure &
        exec /var/fdb/scripts/fdb.bash
    volumes:
      - {type: volume, source: database, target: /var/fdb/data, volume: {nocopy: true}}
    healthcheck:
      test:
        - CMD-SHELL
        - >-
          test -e /var/fdb/data/configured &&
          fdbcli --no-status --timeout 20 --exec 'get emberfs-health'
      interval: 10s
      timeout: 30s
      start_period: 5m

  postgresql:
    image: ${EMBERFS_POSTGRES_IMAGE:-postgres:17-bookworm}
    user: "999:999"
    environment:
      POSTGRES_USER: ember
      POSTGRES_PASSWORD_FILE: /run/emberfs/engine/password
      POSTGRES_INITDB_ARGS: --data-checksums
      # initdb wants an empty directory.
      PGDATA: /var/lib/postgresql/data/pgdata
    volumes:
      - {type: volume, source: database, target: /var/lib/postgresql/data, volume: {nocopy: true}}
      - engine:/run/emberfs/engine:ro
    healthcheck:
      # By TCP, since the server that the image runs during its set-up answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, ember]
      interval: 5s
      timeout: 10s
      start_period: 5m
