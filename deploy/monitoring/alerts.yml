# Alerts for emberfs. "critical" means that programs fail or wait now, or that data is at risk.

groups:
  - name: emberfs-cluster
    rules:
      - alert: EmberfsNoLeader
        expr: >-
          count by (cluster) (up{job=~"emberfs.*", role="manager"})
          unless on (cluster) emberfs_manager_leader == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No manager of {{ $labels.cluster }} is seen to lead, so its disks stop serving.
          remedy: >-
            Run `emberfs status`. If that fails, start the managers and their database. If it works,
            check that Prometheus reaches them, and that its token has not expired.

      - alert: EmberfsNothingDiscovered
        expr: absent(up{job=~"emberfs.*", role="manager"})
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Prometheus has had no list of services from any manager.
          remedy: Check that the managers run, and the URLs and the token under http_sd_configs.

      - alert: EmberfsChainsDown
        expr: emberfs_cluster_chains{health="down"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} chains have no serving replica, so their data cannot be read."
          remedy: >-
            Start the disks that `emberfs status` shows as down. Only if they are gone for good,
            read about `emberfs recover`.

      - alert: EmberfsNotWritable
        expr: emberfs_cluster_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A chain is short of its quorum, or no meta server is up. Writes wait, then fail.
          remedy: Start the services that `emberfs status` shows as down.

      - alert: EmberfsLeasesWithheld
        expr: emberfs_cluster_hindered == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The manager gives no disk a lease.
          remedy: "`emberfs status` names the cause and the way out."

      - alert: EmberfsChainsDegraded
        # The maximum, so that a change of leader does not start the wait again.
        expr: >-
          max by (cluster) (max_over_time(emberfs_cluster_chains{health="degraded"}[1m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} chains have lacked a replica for half an hour."
          remedy: >-
            If `emberfs top` shows repair under way, wait, and take no other disk down. Otherwise
            start or replace the disk that is down.

      - alert: EmberfsServiceDown
        expr: max by (cluster, member, member_role) (emberfs_cluster_member_down{state="down"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.member_role }} service {{ $labels.member }} is down.
          remedy: >-
            Read the end of its log, and start it. For a disk under maintenance, run `emberfs hold`.

      - alert: EmberfsDiskLost
        expr: max by (cluster, member) (emberfs_cluster_member_down{state="lost"})
        labels: {severity: warning}
        annotations:
          summary: The disk {{ $labels.member }} was given up, and its replicas are rebuilt elsewhere.
          remedy: Replace it, or check that the other disks have the room, with `emberfs status`.

      - alert: EmberfsCopyingBlocked
        expr: emberfs_cluster_copying_blocked == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A replica has to move, and has nowhere to go.
          remedy: "`emberfs top` names the obstacle. Most often the cluster needs another disk."

      - alert: EmberfsScrapeFails
        expr: >-
          up{job=~"emberfs.*"} == 0
          and on (cluster) emberfs_manager_leader == 1
          unless on (cluster, service)
          label_replace(emberfs_cluster_member_down, "service", "$1", "member", "(.*)")
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape the {{ $labels.role }} at {{ $labels.instance }}.
          remedy: >-
            Prometheus's page of targets shows the error. Open the port to it, or mount again with
            --metrics.

  - name: emberfs-services
    rules:
      - alert: EmberfsDiskNearlyFull
        expr: emberfs_disk_free_bytes / (emberfs_disk_free_bytes + emberfs_disk_used_bytes) < 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} has {{ $value | humanizePercentage }} of its space left."
          remedy: Add a disk, or remove files; `emberfs du` finds the large ones.

      - alert: EmberfsDiskFull
        expr: emberfs_disk_free_bytes <= 0.02 * (emberfs_disk_free_bytes + emberfs_disk_used_bytes)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} is all but full. Writes to its chains then fail with ENOSPC."
          remedy: Remove files or add a disk. Check that nothing else fills its file system.

      - alert: EmberfsDiskWithoutLease
        expr: emberfs_disk_leased == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} runs, but has no lease and serves nothing."
          remedy: Its log says whether it cannot reach a manager or its drive has stalled.

      - alert: EmberfsDiskDamagesData
        expr: increase(emberfs_disk_repaired_chunks_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.service }} has replaced damaged chunks from other replicas."
          remedy: Run `emberfs scrub`, and check the drive. If it goes on, `emberfs drain` the disk.

      - alert: EmberfsSlowDisk
        expr: >-
          histogram_quantile(0.99, sum by (cluster, service, le)
          (rate(emberfs_rpc_seconds_bucket{method="Read"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One read in a hundred takes {{ $labels.service }} more than a second.
          remedy: >-
            Compare the disks in `emberfs top`. Drain one that is slow alone, and add disks if all
            of them are.

      - alert: EmberfsMetadataStoreFails
        expr: rate(emberfs_meta_failures_total[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} cannot finish its transactions."
          remedy: Check the database and its free space. The service's log has the cause.

      - alert: EmberfsInternalErrors
        expr: increase(emberfs_rpc_errors_total{code="INTERNAL"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} has failed unexpectedly on {{ $labels.service }}."
          remedy: Report it, with the exception from the service's log.

      - alert: EmberfsRestartsOften
        expr: changes(process_start_time_seconds{job=~"emberfs.*"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} at {{ $labels.instance }} keeps restarting.
          remedy: Its log gives the cause before each start. If not, look for OOM kills in `dmesg`.

      - alert: EmberfsMountFails
        expr: >-
          sum by (cluster, instance, code)
          (increase(emberfs_fuse_errors_total{code=~"EIO|ENOSPC|ETIMEDOUT"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Programs on the mount at {{ $labels.instance }} have been given {{ $labels.code }}.
          remedy: The mount's log has the cause. Run `emberfs doctor` on that machine.
