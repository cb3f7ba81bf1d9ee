# Prometheus alert rules. They expect the admin listeners to be scraped as the job "qs".
groups:
  - name: qs
    rules:
      - alert: QsDown
        expr: up{job="qs"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
      - alert: QsNotReady
        expr: qs_ready == 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.db }} on {{ $labels.instance }} has never caught up"
      - alert: QsStale
        expr: qs_age_seconds > 60 and qs_ready == 1
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.db }} on {{ $labels.instance }} serves an old view; see qs status"
      - alert: QsStorageFailing
        expr: qs_storage_failing == 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.db }} on {{ $labels.instance }} cannot write to its disk"
      - alert: QsDamaged
        # A follower mends itself, perhaps in a moment, but its disk is still suspect.
        expr: max_over_time(qs_damaged[15m]) == 1 or increase(qs_repairs_total[15m]) > 0
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.db }} on {{ $labels.instance }} found damage; see its log"
      - alert: QsStillDamaged
        expr: qs_damaged == 1
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.db }} on {{ $labels.instance }} stays damaged; see qs status"
      - alert: QsDeposed
        expr: qs_deposed_by > 0
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.db }} on {{ $labels.instance }} is a deposed root; make it a replica"
      - alert: QsNotServing
        expr: qs_serving == 0 unless on (instance) (qs_ready == 0 or qs_damaged == 1)
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} takes no calls; its /readyz says why"
      - alert: QsRefusingConnections
        expr: rate(qs_refused_connections_total[5m]) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "The {{ $labels.listener }} listener of {{ $labels.instance }} is at a limit"
      - alert: QsRefusingCalls
        expr: rate(qs_grpc_over_limit_total[5m]) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $labels.method }} at a limit; see its log"
      - alert: QsRefusingCredentials
        expr: rate(qs_refused_credentials_total[5m]) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing tokens or certificates; see its log"
      - alert: QsCertificateExpiring
        expr: qs_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} expires within 14 days"
      - alert: QsCertificateAboutToExpire
        expr: qs_certificate_expiry_timestamp_seconds - time() < 86400
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} expires within a day, or has"
      - alert: QsRefusingReads
        expr: rate(qs_reads_refused_total[5m]) > 0
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.db }} on {{ $labels.instance }} is too stale for its readers"
      - alert: QsReadsFailing
        expr: rate(qs_reads_failed_total[5m]) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "Reads of {{ $labels.db }} on {{ $labels.instance }} keep failing"
      - alert: QsFetchesFailing
        expr: rate(qs_fetch_failures_total[5m]) > 0.01 * rate(qs_misses_total[5m])
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Over 1% of misses in {{ $labels.db }} on {{ $labels.instance }} fail"
      - alert: QsReplicaSetAside
        expr: qs_replica_healthy == 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} cannot fetch from {{ $labels.replica }}"
      - alert: QsCacheFull
        expr: rate(qs_values_not_stored_total[15m]) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.db }} on {{ $labels.instance }} is at its hard cache limit"
      - alert: QsEtcdFilling
        expr: qs_etcd_used_bytes / (qs_etcd_quota_bytes > 0) > 0.8
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "The etcd of {{ $labels.db }} on {{ $labels.instance }} is over 80% full"
      - alert: QsArchiveFailing
        expr: qs_archive_failing == 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.db }} on {{ $labels.instance }} cannot publish to its archive"
