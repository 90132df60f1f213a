# promtool test rules deploy/prometheus/alerts_test.yml
# One sample a minute. `stale` is the exporter's exit, and `_x9` is nine minutes before it started.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a crash seen by one scrape pages with the user's labels, outlives the exporter, and lapses
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a", team="vision"}', values: 0+60x5 stale}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="a", team="vision"}', values: 0x5 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a", team="vision"}', values: 0x4 1 stale}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="a", team="vision", kind="segfault"}', values: 0x4 15 stale}
    alert_rule_test:
      - eval_time: 30m
        alertname: TrainingSegfault
        exp_alerts:
          - exp_labels: {run: r, run_id: "1", host: a, team: vision, kind: segfault, severity: critical}
            exp_annotations: {summary: r on a crashed with a segfault., runbook: "docs/incidents.md#segfault"}
    promql_expr_test:
      - eval_time: 4m
        expr: &firing count by (alertname, host, severity) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 5m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingSegfault", host="a", severity="critical"}', value: 1}
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingSegfault", host="a", severity="critical"}', value: 1}
      - eval_time: 40m
        expr: *firing
        exp_samples: []

  - name: a recovery clears the alert at once
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x20}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0x20}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x20}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="a", kind="dataloader_stall"}', values: 0x4 13x4 0x10}
    promql_expr_test:
      - eval_time: 9m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingDataloaderStall", host="a", severity="critical"}', value: 1}
      - eval_time: 10m
        expr: *firing
        exp_samples: []

  - name: a divergence warns and then pages, zeros page, and a NaN validation loss only warns
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x10}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0x10}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x10}
      - {series: 'sidecar_run_warning{run="r", run_id="1", host="a", kind="divergence"}', values: 1x4 0x5}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="a", kind="divergence"}', values: 0x4 13x5}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="s", run_id="2", host="b"}', values: 0+60x10}
      - {series: 'sidecar_run_start_timestamp_seconds{run="s", run_id="2", host="b"}', values: 0x10}
      - {series: 'sidecar_run_ended{run="s", run_id="2", host="b"}', values: 0x10}
      - {series: 'sidecar_run_warning{run="s", run_id="2", host="b", kind="nan_validation"}', values: 1x4 0x5}
      - {series: 'sidecar_run_cause_score{run="s", run_id="2", host="b", kind="not_learning"}', values: 0x4 12x5}
    promql_expr_test:
      - eval_time: 3m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingWarning", host="a", severity="warning"}', value: 1}
          - {labels: '{alertname="TrainingWarning", host="b", severity="warning"}', value: 1}
      - eval_time: 8m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingDivergence", host="a", severity="critical"}', value: 1}
          - {labels: '{alertname="TrainingNotLearning", host="b", severity="critical"}', value: 1}

  - name: a restart does not hide the crash before it
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x5 stale}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0x5 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x4 1 stale}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="a", kind="device_assert"}', values: 0x4 22 stale}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="2", host="a"}', values: _x6 360+60x20}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="2", host="a"}', values: _x6 330x20}
      - {series: 'sidecar_run_ended{run="r", run_id="2", host="a"}', values: _x6 0x20}
      - {series: 'sidecar_run_cause_score{run="r", run_id="2", host="a", kind="device_assert"}', values: _x6 0x20}
    promql_expr_test:
      - eval_time: 15m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingDeviceAssert", host="a", severity="critical"}', value: 1}

  - name: one fault on many nodes is one alert, even when a peer times out after the cause's alert has lapsed
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x5 stale}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0x5 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x4 1 stale}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="a", kind="gpu_oom"}', values: 0x4 19 stale}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="b"}', values: 0+60x45 stale}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="b"}', values: 0x45 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="b"}', values: 0x44 1 stale}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="b", kind="collective_failure"}', values: 0x44 1.5 stale}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="c"}', values: 0+60x45 stale}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="c"}', values: 0x45 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="c"}', values: 0x44 1 stale}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="c", kind="hang"}', values: 0x7 1.6x37 stale}
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingGpuOom", host="a", severity="critical"}', value: 1}
      - eval_time: 60m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingGpuOom", host="a", severity="critical"}', value: 1}
      - eval_time: 80m
        expr: *firing
        exp_samples: []

  - name: an earlier attempt's cause does not stand in for the next attempt's
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x5 stale}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0x5 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x4 1 stale}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="a", kind="nan_loss"}', values: 0x4 24 stale}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="2", host="b"}', values: _x6 360+60x20}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="2", host="b"}', values: _x6 330x20}
      - {series: 'sidecar_run_ended{run="r", run_id="2", host="b"}', values: _x6 0x20}
      - {series: 'sidecar_run_cause_score{run="r", run_id="2", host="b", kind="hang"}', values: _x6 0x3 1.5x16}
    promql_expr_test:
      - eval_time: 8m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingNanLoss", host="a", severity="critical"}', value: 1}
      - eval_time: 12m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingHang", host="b", severity="critical"}', value: 1}

  - name: jobs of one name in two namespaces are two jobs
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a", namespace="x"}', values: 0+60x5}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="a", namespace="x"}', values: 0x5}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="a", namespace="x", kind="nan_loss"}', values: 24x5}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="b", namespace="y"}', values: 0+60x5}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="b", namespace="y"}', values: 0x5}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="b", namespace="y", kind="hang"}', values: 1.5x5}
    promql_expr_test:
      - eval_time: 5m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingNanLoss", host="a", severity="critical"}', value: 1}
          - {labels: '{alertname="TrainingHang", host="b", severity="critical"}', value: 1}

  - name: array tasks, and two users' jobs of one name, each alert
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a", job_id="7_0", user="ada"}', values: 0+60x5}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="a", job_id="7_0", user="ada"}', values: 0x5}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="a", job_id="7_0", user="ada", kind="nan_loss"}', values: 24x5}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="2", host="a", job_id="7_1", user="ada"}', values: 0+60x5}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="2", host="a", job_id="7_1", user="ada"}', values: 0x5}
      - {series: 'sidecar_run_cause_score{run="r", run_id="2", host="a", job_id="7_1", user="ada", kind="hang"}', values: 1.5x5}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="3", host="a", job_id="7_1", user="bob"}', values: 0+60x5}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="3", host="a", job_id="7_1", user="bob"}', values: 0x5}
      - {series: 'sidecar_run_cause_score{run="r", run_id="3", host="a", job_id="7_1", user="bob", kind="segfault"}', values: 15x5}
    promql_expr_test:
      - eval_time: 5m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingNanLoss", host="a", severity="critical"}', value: 1}
          - {labels: '{alertname="TrainingHang", host="a", severity="critical"}', value: 1}
          - {labels: '{alertname="TrainingSegfault", host="a", severity="critical"}', value: 1}

  - name: a termination pages nobody, nor does the peer that it cut off
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x5 stale}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0x5 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x4 1 stale}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="a", kind="terminated"}', values: 0x4 1.6 stale}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="b"}', values: 0+60x5 stale}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="b"}', values: 0x5 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="b"}', values: 0x4 1 stale}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="b", kind="collective_failure"}', values: 0x4 1.5 stale}
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingTerminated", host="a", severity="info"}', value: 1}

  - name: a failure that a Pushgateway or textfile serves for ever lapses too
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x5 300x200}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0x205}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x4 1x200}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="a", kind="exception"}', values: 0x4 14x200}
    promql_expr_test:
      - eval_time: 30m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingException", host="a", severity="critical"}', value: 1}
      - eval_time: 40m
        expr: *firing
        exp_samples: []
      - eval_time: 180m
        expr: *firing
        exp_samples: []

  - name: a node whose clock is a day behind still pages, and has not vanished
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: -86400+60x20}
      - {series: 'sidecar_run_start_timestamp_seconds{run="r", run_id="1", host="a"}', values: -86400x20}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x20}
      - {series: 'sidecar_run_cause_score{run="r", run_id="1", host="a", kind="nan_loss"}', values: 0x9 24x10}
    promql_expr_test:
      - eval_time: 8m
        expr: *firing
        exp_samples: []
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingNanLoss", host="a", severity="critical"}', value: 1}

  - name: a warning fires while the job runs, and no longer
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x9 540x20}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x9 1x20}
      - {series: 'sidecar_run_warning{run="r", run_id="1", host="a", kind="disk_full"}', values: 0x1 1x28}
    promql_expr_test:
      - eval_time: 5m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TrainingWarning", host="a", severity="warning"}', value: 1}
      - eval_time: 11m
        expr: *firing
        exp_samples: []

  - name: a sidecar that goes silent far from the last step has vanished
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x5 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x5 stale}
      - {series: 'sidecar_run_remaining_seconds{run="r", run_id="1", host="a"}', values: 7200x5 stale}
    promql_expr_test:
      - eval_time: 6m
        expr: *firing
        exp_samples: []
      - eval_time: 9m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SidecarVanished", host="a", severity="warning"}', value: 1}
      - eval_time: 40m
        expr: *firing
        exp_samples: []

  - name: a pushed run that stops pushing without an end has vanished
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x5 300x60}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x65}
    promql_expr_test:
      - eval_time: 6m
        expr: *firing
        exp_samples: []
      - eval_time: 12m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SidecarVanished", host="a", severity="warning"}', value: 1}
      - eval_time: 40m
        expr: *firing
        exp_samples: []

  - name: a missed scrape, a finish near the last step and a finish seen by another route are quiet
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x4 stale 360+60x20}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x4 stale 0x20}
      - {series: 'sidecar_run_remaining_seconds{run="r", run_id="1", host="a"}', values: 7200x4 stale 7200x20}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="b"}', values: 0+60x5 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="b"}', values: 0x5 stale}
      - {series: 'sidecar_run_remaining_seconds{run="r", run_id="1", host="b"}', values: 310-60x5 stale}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="c"}', values: 0+60x5 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="c"}', values: 0x5 stale}
      - {series: 'sidecar_run_remaining_seconds{run="r", run_id="1", host="c"}', values: 7200x5 stale}
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="c", job="sidecar"}', values: 0+60x5 330x20}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="c", job="sidecar"}', values: 0x5 1x20}
    promql_expr_test:
      - eval_time: 7m
        expr: *firing
        exp_samples: []
      - eval_time: 15m
        expr: *firing
        exp_samples: []

  - name: without a known last step, an unseen end is only noted
    interval: 1m
    input_series:
      - {series: 'sidecar_run_last_seen_timestamp_seconds{run="r", run_id="1", host="a"}', values: 0+60x5 stale}
      - {series: 'sidecar_run_ended{run="r", run_id="1", host="a"}', values: 0x5 stale}
    promql_expr_test:
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="SidecarEndNotSeen", host="a", severity="info"}', value: 1}
