# Generated from deploy/alertmanager/alertmanager.yml by deploy/kubernetes/generate.py. Do not edit.
apiVersion: monitoring.coreos.com/v1alpha1
kind: AlertmanagerConfig
metadata:
  name: training-sidecar
spec:
  route:
    receiver: nobody
    groupBy:
    - run
    - job_id
    - user
    - namespace
    - attempt
    groupWait: 30s
    groupInterval: 5m
    repeatInterval: 12h
    routes:
    - matchers:
      - name: severity
        matchType: '='
        value: critical
      - name: kind
        matchType: =~
        value: hang|collective_failure
      receiver: pager
      groupWait: 2m
    - matchers:
      - name: severity
        matchType: '='
        value: critical
      receiver: pager
    - matchers:
      - name: severity
        matchType: '='
        value: warning
      receiver: chat
    matchers:
    - name: run
      matchType: =~
      value: .+
  inhibitRules:
  - sourceMatch:
    - name: severity
      matchType: '='
      value: critical
    - name: kind
      matchType: =~
      value: .+
    - name: kind
      matchType: '!~'
      value: hang|collective_failure
    targetMatch:
    - name: kind
      matchType: =~
      value: hang|collective_failure
    - name: run
      matchType: =~
      value: .+
    equal:
    - run
    - job_id
    - user
    - namespace
    - attempt
  - sourceMatch:
    - name: severity
      matchType: '='
      value: critical
    - name: kind
      matchType: '='
      value: hang
    targetMatch:
    - name: kind
      matchType: '='
      value: collective_failure
    - name: run
      matchType: =~
      value: .+
    equal:
    - run
    - job_id
    - user
    - namespace
    - attempt
  - sourceMatch:
    - name: kind
      matchType: =~
      value: .+
    - name: kind
      matchType: '!~'
      value: hang|collective_failure
    - name: severity
      matchType: =~
      value: critical|info
    targetMatch:
    - name: alertname
      matchType: '='
      value: SidecarVanished
    - name: run
      matchType: =~
      value: .+
    equal:
    - run
    - job_id
    - user
    - namespace
    - attempt
  - sourceMatch:
    - name: severity
      matchType: '='
      value: critical
    - name: kind
      matchType: =~
      value: .+
    targetMatch:
    - name: alertname
      matchType: '='
      value: TrainingWarning
    - name: run
      matchType: =~
      value: .+
    equal:
    - run
    - job_id
    - user
    - namespace
    - attempt
  receivers:
  - name: nobody
  - name: pager
    webhookConfigs:
    - urlSecret:
        name: training-sidecar-receivers
        key: pager
      sendResolved: false
  - name: chat
    webhookConfigs:
    - urlSecret:
        name: training-sidecar-receivers
        key: chat
      sendResolved: false
