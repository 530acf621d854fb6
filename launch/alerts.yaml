# Prometheus alert rules for a job that has --metrics_port. List this file under rule_files.
groups:
  - name: trainer
    rules:
      - alert: TrainerStalled
        expr: changes(trainer_step[15m]) == 0 and on (instance) trainer_state{state="running"} == 1
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is running, and has taken no step for half an hour."
      - alert: TrainerNotSaving
        expr: trainer_unsaved_seconds > 600
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has over ten minutes of training that is not saved."
      - alert: TrainerRestartingOften
        expr: increase(trainer_restarts_total[1h]) > 10
        labels: {severity: warning}
        annotations:
          summary: "The tasks of {{ $labels.instance }} have restarted over ten times in an hour."
      - alert: TrainerBehindItsData
        expr: trainer_data_lag_seconds > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not caught up with its data for an hour."
      - alert: TrainerPartRejected
        expr: delta(trainer_parts_rejected[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A gate of {{ $labels.instance }} has set new data aside. See `status`."
      - alert: TrainerExportHeld
        expr: trainer_export_held == 1
        labels: {severity: warning}
        annotations:
          summary: "A gate of {{ $labels.instance }} has held an export, so servers have an older model."
