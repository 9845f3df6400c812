# For `promtool test rules`. Each series is just sound for 100 minutes, and then just unsound.
rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: peer_feed_interval_seconds, values: 3600x200}
      - {series: peer_disk_size_bytes, values: 1000x200}
      - {series: 'up{job="peermarket"}', values: 1x99 0x100}
      - {series: peer_ready, values: 1x99 0x100}
      - {series: peer_feed_age_seconds, values: 6000x99 6001x100}
      - {series: peer_subscription_gap, values: 0x99 1x100}
      - {series: peer_comparison_age_seconds, values: 10800x99 10801x100}
      - {series: peer_roster_remaining_seconds, values: 1209600x99 1209599x100}
      - {series: peer_certificate_remaining_seconds, values: 2592000x99 2591999x100}
      - {series: peer_disk_free_bytes, values: 101x99 99x100}
      - {series: peer_overdue_amount, values: 0x99 0.01x100}
      - {series: peer_backup_age_seconds, values: 172800x99 172801x100}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 99m, exp_samples: []}
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 104m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 195m
        exp_samples:
          - {labels: '{alertname="PeerDown"}', value: 1}
          - {labels: '{alertname="PeerNotReady"}', value: 1}
          - {labels: '{alertname="PeerFeedStopped"}', value: 1}
          - {labels: '{alertname="PeerSubscriptionGap"}', value: 1}
          - {labels: '{alertname="PeerCounterpartyLost"}', value: 1}
          - {labels: '{alertname="PeerRosterExpiring"}', value: 1}
          - {labels: '{alertname="PeerCertificateExpiring"}', value: 1}
          - {labels: '{alertname="PeerDiskFilling"}', value: 1}
          - {labels: '{alertname="PeerInvoiceOverdue"}', value: 1}
          - {labels: '{alertname="PeerBackupStale"}', value: 1}
  - interval: 1m # a daemon that is not scraped at all
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="PeerDown"}', value: 1}]
