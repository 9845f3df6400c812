# Prometheus rules for peers that are scraped under the job name peermarket.
groups:
  - name: peermarket
    rules:
      - alert: PeerDown
        expr: up{job="peermarket"} == 0 or absent(up{job="peermarket"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon gives no metrics. Read its log.
      - alert: PeerNotReady
        expr: peer_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon runs, but cannot do its work. `peer health` says why.
      - alert: PeerFeedStopped
        expr: peer_feed_age_seconds > 1.5 * peer_feed_interval_seconds + 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.feed }} has stopped gaining rows. Check its file, and its timer."
      - alert: PeerSubscriptionGap
        expr: peer_subscription_gap == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The forecasts of {{ $labels.model }} lack {{ $labels.seller }}. Run `peer status`."
      - alert: PeerCounterpartyLost
        expr: peer_comparison_age_seconds > 3 * 3600
        for: 90m # a daemon first compares records an hour after it starts
        labels: {severity: warning}
        annotations:
          summary: "Records were not compared with {{ $labels.peer }}. `peer settle` says why."
      - alert: PeerRosterExpiring
        expr: peer_roster_remaining_seconds < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.signer }} must extend {{ $labels.roster }} with `peer roster --keep`."
      - alert: PeerCertificateExpiring
        expr: peer_certificate_remaining_seconds < 30 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The certificate expires within 30 days. Run `peer renew`.
      - alert: PeerDiskFilling
        expr: peer_disk_free_bytes < 0.1 * peer_disk_size_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Under a tenth of the home's disk is free. Make room, or run `peer prune`.
      - alert: PeerInvoiceOverdue
        expr: peer_overdue_amount > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The account with {{ $labels.peer }} is past due. See `peer statement`."
      - alert: PeerBackupStale
        expr: peer_backup_age_seconds > 2 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No whole backup was written for two days. Run `peer backup`.
