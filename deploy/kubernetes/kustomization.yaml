# The cluster's wiring, applied once:  kubectl apply -n monitoring -k deploy/kubernetes
# It needs the Prometheus Operator. The example Jobs are not part of it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs:
      app.kubernetes.io/name: training-sidecar
      # Whatever your Prometheus selects monitors and rules by. kube-prometheus-stack wants its Helm release's name.
      release: kube-prometheus-stack
resources:
  - monitoring/pod-monitor.yaml
  - monitoring/prometheus-rule.yaml
  - monitoring/dashboards.yaml
  - monitoring/alertmanager-config.yaml
