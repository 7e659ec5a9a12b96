# Scrapes one emberfs cluster; see docs/monitoring.md. Paths are relative to this file.

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The rules and the dashboard need job names that begin with "emberfs", and the label `cluster`.
  - job_name: emberfs
    # Prometheus 2.42 does not fill in the default type for discovery.
    authorization: &token {type: Bearer, credentials_file: emberfs.token}
    # With TLS, also write https in the URLs below, and give each of them this tls_config.
    # scheme: https
    # tls_config: {ca_file: emberfs-ca.pem}
    http_sd_configs:
      # One for each manager.
      - {url: "http://node1:7400/targets", authorization: *token, refresh_interval: 30s}
      - {url: "http://node2:7400/targets", authorization: *token, refresh_interval: 30s}
    relabel_configs: &cluster
      - {target_label: cluster, replacement: main}

  # Those that were started with --metrics.
  - job_name: emberfs-mounts
    authorization: *token
    static_configs:
      - targets: ["client1:7490"]
        labels: {role: mount}
    relabel_configs: *cluster
