# Prometheus alert rules for a Denoised fleet. docs/monitoring.md says what to do about each.
# Every worker and gateway reports the same denoised_queue_* values, so the rules take their max.
groups:
  - name: denoised
    rules:
      - alert: NoWorker
        expr: max by (queue) (denoised_queue_waiting) > 0 and max by (queue) (denoised_queue_workers) == 0
        for: 5m  # if you scale from zero, allow for the time that the model takes to load
        labels: {severity: critical}
        annotations: {summary: "Jobs wait in queue {{ $labels.queue }}, which has no worker."}

      - alert: RequestsTurnedAway
        expr: sum by (queue) (increase(denoised_gateway_turned_away_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "Requests for queue {{ $labels.queue }} find no worker."}

      - alert: OldJob
        # Raise this for a queue whose batches are meant to wait.
        expr: max by (queue) (denoised_queue_oldest_wait_seconds) > 300
        labels: {severity: warning}
        annotations: {summary: "A job has waited over five minutes in queue {{ $labels.queue }}."}

      - alert: DeadLetters
        # It fires until the letters are retried, forgotten or expire.
        expr: max by (queue) (denoised_queue_dead_letters) > 0
        labels: {severity: warning}
        annotations: {summary: "Queue {{ $labels.queue }} has {{ $value }} dead letters."}

      - alert: WorkerLost
        expr: sum by (queue) (increase(denoised_job_takeovers_total[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "A worker of queue {{ $labels.queue }} died or froze."}

      - alert: JobsFailing
        expr: >
          sum by (queue) (rate(denoised_job_endings_total{status="failed"}[10m]))
          / sum by (queue) (rate(denoised_job_endings_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the jobs in queue {{ $labels.queue }} fail."}

      - alert: RedisDown
        # A gateway with no key fails its scrapes until it has reached Redis, hence `absent`.
        # Remove this rule if you run no gateway.
        expr: denoised_gateway_server_up == 0 or absent(denoised_gateway_server_up)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A gateway cannot reach Redis, or no gateway can be scraped."}
