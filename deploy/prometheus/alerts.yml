# Rules for training-sidecar. docs/alerting.md explains them, and alerts_test.yml tests them.
#
# Every sidecar_run_* series carries run, run_id, host, job_id, user and the user's labels, which thus reach the alerts.
# (run, run_id, host) is one node's attempt, and (run, job_id, user, namespace) is a job over all its nodes.
# The rules are one group because each needs the result of those above it, from the same evaluation.
groups:
  - name: training-sidecar
    rules:
      # A Pushgateway or a textfile serves its last values for ever, so being served is not being alive.
      # `changes` covers a node whose clock is wrong.
      - record: sidecar:node_live
        expr: |
          sidecar_run_ended == 0
          and (
            time() - sidecar_run_last_seen_timestamp_seconds < 120
            or changes(sidecar_run_last_seen_timestamp_seconds[2m]) > 0
          )

      # Heard from in the last 30 minutes, which is how long an alert outlives its exporter.
      - record: sidecar:node_recent
        expr: |
          time() - last_over_time(sidecar_run_last_seen_timestamp_seconds[30m]) < 1800
          or changes(sidecar_run_last_seen_timestamp_seconds[30m]) > 0

      # Each node's last verdict. A recovery writes 0, and so clears it; an exit writes nothing.
      # The window is long because peers can take far longer to time out than the cause took to die.
      - record: sidecar:node_failure
        expr: last_over_time(sidecar_run_cause_score[2h]) > 0

      # When the job's latest failed attempt began. What had ended before then belongs to an earlier attempt.
      - record: sidecar:failed_attempt_start
        expr: |
          max by (run, job_id, user, namespace) (
            last_over_time(sidecar_run_start_timestamp_seconds[30m])
            and on (run, run_id, host) sidecar:node_failure
            and on (run, run_id, host) sidecar:node_recent
          )

      # One series for each failed job: the cause's kind, with the labels of the node where it arose.
      - record: sidecar:run_cause
        expr: |
          topk by (run, job_id, user, namespace) (1,
            sidecar:node_failure
            and on (run, run_id, host) (
              last_over_time(sidecar_run_last_seen_timestamp_seconds[2h])
              >= on (run, job_id, user, namespace) group_left () sidecar:failed_attempt_start
            )
          )

      # No longer live, with neither an end nor a failure seen by any route.
      - record: sidecar:node_silent
        expr: |
          sidecar:node_recent
          unless on (run, run_id, host) sidecar:node_live
          unless on (run, run_id, host) last_over_time(sidecar_run_ended[30m]) == 1
          unless on (run, run_id, host) sidecar:node_failure

      - alert: TrainingNanLoss
        expr: sidecar:run_cause{kind="nan_loss"}
        labels:
          severity: critical
        annotations:
          summary: "The loss of {{ $labels.run }} on {{ $labels.host }} is NaN or infinite."
          runbook: docs/incidents.md#nan_loss

      - alert: TrainingDeviceAssert
        expr: sidecar:run_cause{kind="device_assert"}
        labels:
          severity: critical
        annotations:
          summary: "GPU kernel assertions failed in {{ $labels.run }} on {{ $labels.host }}."
          runbook: docs/incidents.md#device_assert

      - alert: TrainingSegfault
        expr: sidecar:run_cause{kind="segfault"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} crashed with a segfault."
          runbook: docs/incidents.md#segfault

      - alert: TrainingDataloaderStall
        expr: sidecar:run_cause{kind="dataloader_stall"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} is stuck waiting for its data loader."
          runbook: docs/incidents.md#dataloader_stall

      - alert: TrainingNanGradient
        expr: sidecar:run_cause{kind="nan_gradient"}
        labels:
          severity: critical
        annotations:
          summary: "The gradients of {{ $labels.run }} on {{ $labels.host }} are not finite."
          runbook: docs/incidents.md#nan_gradient

      - alert: TrainingDivergence
        expr: sidecar:run_cause{kind="divergence"}
        labels:
          severity: critical
        annotations:
          summary: "The loss of {{ $labels.run }} on {{ $labels.host }} has diverged."
          runbook: docs/incidents.md#divergence

      - alert: TrainingNotLearning
        expr: sidecar:run_cause{kind="not_learning"}
        labels:
          severity: critical
        annotations:
          summary: "The loss and the gradient of {{ $labels.run }} on {{ $labels.host }} are exactly 0."
          runbook: docs/incidents.md#not_learning

      - alert: TrainingDataloaderFailure
        expr: sidecar:run_cause{kind="dataloader_failure"}
        labels:
          severity: critical
        annotations:
          summary: "The data loader of {{ $labels.run }} on {{ $labels.host }} failed."
          runbook: docs/incidents.md#dataloader_failure

      - alert: TrainingHang
        expr: sidecar:run_cause{kind="hang"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} has stopped making progress."
          runbook: docs/incidents.md#hang

      - alert: TrainingCudaError
        expr: sidecar:run_cause{kind="cuda_error"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} failed with a GPU runtime error."
          runbook: docs/incidents.md#cuda_error

      - alert: TrainingGpuOom
        expr: sidecar:run_cause{kind="gpu_oom"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} ran out of GPU memory."
          runbook: docs/incidents.md#gpu_oom

      - alert: TrainingHostOom
        expr: sidecar:run_cause{kind="host_oom"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} ran out of host memory."
          runbook: docs/incidents.md#host_oom

      - alert: TrainingShmExhausted
        expr: sidecar:run_cause{kind="shm_exhausted"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} ran out of shared memory."
          runbook: docs/incidents.md#shm_exhausted

      - alert: TrainingDiskFull
        expr: sidecar:run_cause{kind="disk_full"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} ran out of disk space."
          runbook: docs/incidents.md#disk_full

      - alert: TrainingCollectiveFailure
        expr: sidecar:run_cause{kind="collective_failure"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} lost contact with its peers."
          runbook: docs/incidents.md#collective_failure

      - alert: TrainingGpuHardware
        expr: sidecar:run_cause{kind="gpu_hardware"}
        labels:
          severity: critical
        annotations:
          summary: "A GPU of {{ $labels.run }} on {{ $labels.host }} has a hardware fault."
          runbook: docs/incidents.md#gpu_hardware

      - alert: TrainingNativeAbort
        expr: sidecar:run_cause{kind="native_abort"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} aborted in native code."
          runbook: docs/incidents.md#native_abort

      - alert: TrainingException
        expr: sidecar:run_cause{kind="exception"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} died of an uncaught exception."
          runbook: docs/incidents.md#exception

      - alert: TrainingExitError
        expr: sidecar:run_cause{kind="exit_error"}
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} exited with an error, and did not say why."
          runbook: docs/incidents.md#exit_error

      # Ctrl-C, a time limit or a preemption pages nobody. The wait lets a peer show a real cause first.
      - alert: TrainingTerminated
        expr: sidecar:run_cause{kind="terminated"}
        for: 1m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} was stopped from outside."
          runbook: docs/incidents.md#terminated

      - alert: TrainingWarning
        expr: |
          sidecar_run_warning == 1
          and on (run, run_id, host) sidecar:node_live
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} is running, with a {{ $labels.kind }} warning."
          runbook: "docs/incidents.md#{{ $labels.kind }}"

      # A healthy job exits without waiting for a scrape, so silence alone proves nothing. It does if the run was far
      # from its last step, or if a Pushgateway or textfile, which is always told of the end, still says "running".
      - alert: SidecarVanished
        expr: |
          sidecar:node_silent
          and on (run, run_id, host) (
            last_over_time(sidecar_run_remaining_seconds[30m]) > 300
            or sidecar_run_ended == 0
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The sidecar of {{ $labels.run }} on {{ $labels.host }} vanished before the run had finished."
          runbook: docs/alerting.md#a-sidecar-that-vanished

      - alert: SidecarEndNotSeen
        expr: |
          sidecar:node_silent
          unless on (run, run_id, host) last_over_time(sidecar_run_remaining_seconds[30m])
          unless on (run, run_id, host) sidecar_run_ended
        for: 2m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.run }} on {{ $labels.host }} either finished between two scrapes or vanished."
          runbook: docs/alerting.md#a-sidecar-that-vanished
