# One fault is one page. This serves both the shipped Prometheus rules and `--alertmanager`; see docs/alerting.md.
# `attempt` is an optional label of your own (--label attempt=...) that keeps the retries of one job apart.
route:
  receiver: nobody
  group_by: [run, job_id, user, namespace, attempt]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    # These are also what the peers of a failed node report, so they wait longer for a cause to show.
    - matchers: ['severity="critical"', 'kind=~"hang|collective_failure"']
      receiver: pager
      group_wait: 2m
    - matchers: ['severity="critical"']
      receiver: pager
    - matchers: ['severity="warning"']
      receiver: chat

inhibit_rules:
  # A cause on one node mutes what follows from it on the others.
  - source_matchers: ['severity="critical"', 'kind=~".+"', 'kind!~"hang|collective_failure"']
    target_matchers: ['kind=~"hang|collective_failure"']
    equal: [run, job_id, user, namespace, attempt]
  - source_matchers: ['severity="critical"', 'kind="hang"']
    target_matchers: ['kind="collective_failure"']
    equal: [run, job_id, user, namespace, attempt]
  # It also explains why the other nodes' sidecars went away. After a hang or a lost peer, though, the sidecar that
  # vanished is the best pointer to the node that died.
  - source_matchers: ['kind=~".+"', 'kind!~"hang|collective_failure"', 'severity=~"critical|info"']
    target_matchers: ['alertname="SidecarVanished"']
    equal: [run, job_id, user, namespace, attempt]
  - source_matchers: ['severity="critical"', 'kind=~".+"']
    target_matchers: ['alertname="TrainingWarning"']
    equal: [run, job_id, user, namespace, attempt]

# Replace the two webhooks with your own receivers. Keep send_resolved off: the alert for a dead job lapses
# in the end, which is no recovery.
receivers:
  - name: nobody
  - name: pager
    webhook_configs:
      - url: http://127.0.0.1:5001/pager
        send_resolved: false
  - name: chat
    webhook_configs:
      - url: http://127.0.0.1:5001/chat
        send_resolved: false
