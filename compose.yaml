# A cluster on one Docker host; see docs/docker.md. Start it with `docker compose up`.

x-logging: &logging
  driver: json-file
  options: {max-size: 10m, max-file: "3"}

x-emberfs: &emberfs
  # `init` builds it.
  image: ${EMBERFS_IMAGE:-emberfs}:${EMBERFS_DATABASE:-foundationdb}
  pull_policy: never
  logging: *logging
  # The name of a container that is down must not be looked up outside, where a stranger who
  # answered to it would be sent the token.
  dns: 127.0.0.1
  dns_opt: ["timeout:1", "attempts:1"]

x-environment: &environment
  EMBERFS_CLUSTER: ember://manager-1:7400,manager-2:7400
  EMBERFS_TOKEN_FILE: /run/emberfs/token/token
  EMBERFS_BUSY_POLL:

x-service: &service
  <<: *emberfs
  restart: unless-stopped
  # A service gives itself 15 s.
  stop_grace_period: 20s
  read_only: true
  tmpfs: /tmp
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test: [CMD, emberfs-alive, "7400"]
    interval: 10s
    timeout: 10s
    start_period: 2m

x-on-database: &on-database
  <<: *service
  env_file: deploy/${EMBERFS_DATABASE:-foundationdb}.env
  networks: [default, database]
  volumes: ["token:/run/emberfs/token:ro", "engine:/run/emberfs/engine:ro"]

x-manager: &manager
  <<: *on-database
  environment:
    <<: *environment
    EMBERFS_CLUSTER_ID:
    EMBERFS_DISKS: "4"
  depends_on:
    init: {condition: service_completed_successfully}
    database: {condition: service_healthy}

x-after-managers: &after-managers
  environment: *environment
  # Each waits for a manager by itself. This orders the stop.
  depends_on: [manager-1, manager-2]

x-meta: &meta
  <<: [*on-database, *after-managers]

x-storage: &storage
  <<: [*service, *after-managers]
  environment:
    <<: *environment
    EMBERFS_CAPACITY:
    EMBERFS_DATA_DIR: /var/lib/emberfs

services:
  init:
    image: ${EMBERFS_IMAGE:-emberfs}:${EMBERFS_DATABASE:-foundationdb}
    # Else Compose would prefer a registry's image of this name to building it.
    pull_policy: never
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: ${EMBERFS_DATABASE:-foundationdb}
      args:
        BASE_IMAGE: ${EMBERFS_BASE_IMAGE:-debian:bookworm-slim}
        FDB_IMAGE: ${EMBERFS_FDB_IMAGE:-foundationdb/foundationdb:7.3.69}
    command: [emberfs-init, "${EMBERFS_DATABASE:-foundationdb}", /volumes]
    user: root
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    security_opt: ["no-new-privileges:true"]
    read_only: true
    network_mode: none
    logging: *logging
    volumes: ["token:/volumes/token", "engine:/volumes/engine", "database:/volumes/database"]

  database:
    extends:
      file: deploy/databases.yaml
      service: ${EMBERFS_DATABASE:-foundationdb}
    hostname: database
    restart: unless-stopped
    stop_grace_period: 1m
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: *logging
    networks: [database]
    depends_on:
      init: {condition: service_completed_successfully}

  # A service advertises its host name, so that its address may change.
  manager-1:
    <<: *manager
    hostname: manager-1
    command: emberfs serve manager --name manager-1 --listen 0.0.0.0:7400
  manager-2:
    <<: *manager
    hostname: manager-2
    command: emberfs serve manager --name manager-2 --listen 0.0.0.0:7400

  meta-1:
    <<: *meta
    hostname: meta-1
    command: emberfs serve meta --name meta-1 --listen 0.0.0.0:7400
  meta-2:
    <<: *meta
    hostname: meta-2
    command: emberfs serve meta --name meta-2 --listen 0.0.0.0:7400

  storage-1:
    <<: *storage
    hostname: storage-1
    command: emberfs serve storage --name storage-1 --listen 0.0.0.0:7400
    volumes: ["token:/run/emberfs/token:ro", "storage-1:/var/lib/emberfs"]
  storage-2:
    <<: *storage
    hostname: storage-2
    command: emberfs serve storage --name storage-2 --listen 0.0.0.0:7400
    volumes: ["token:/run/emberfs/token:ro", "storage-2:/var/lib/emberfs"]
  storage-3:
    <<: *storage
    hostname: storage-3
    command: emberfs serve storage --name storage-3 --listen 0.0.0.0:7400
    volumes: ["token:/run/emberfs/token:ro", "storage-3:/var/lib/emberfs"]
  storage-4:
    <<: *storage
    hostname: storage-4
    command: emberfs serve storage --name storage-4 --listen 0.0.0.0:7400
    volumes: ["token:/run/emberfs/token:ro", "storage-4:/var/lib/emberfs"]

  client:
    <<: *emberfs
    command: [emberfs-client, /mnt/ember, --allow-other]
    environment: *environment
    user: root
    cap_add: [SYS_ADMIN]
    devices: [/dev/fuse]
    # Docker's AppArmor profile forbids every mount.
    security_opt: ["apparmor:unconfined"]
    restart: unless-stopped
    # Time to save the files that are open. It waits up to 120 s for the cluster.
    stop_grace_period: 130s
    volumes: ["token:/run/emberfs/token:ro"]
    depends_on: [meta-1, meta-2, storage-1, storage-2, storage-3, storage-4]
    healthcheck:
      test: [CMD-SHELL, "grep -q ' /mnt/ember fuse.emberfs ' /proc/mounts && stat /mnt/ember/."]
      interval: 5s
      timeout: 30s
      start_period: 5m

networks:
  default:
  # FoundationDB has no passwords, so only the managers and the meta servers can reach it.
  database:
    internal: true

volumes:
  token:
  engine:
  database:
  storage-1:
  storage-2:
  storage-3:
  storage-4:
