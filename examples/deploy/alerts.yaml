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
      - alert: QsArchiveFailing
        expr: qs_archive_failing == 1
        for: 10m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.db }} on {{ $labels.instance }} cannot publish to its archive"
