# Wraps the trainer of every Pod labelled training-sidecar/inject: "true". docs/kubernetes.md explains it.
# Set the image in policy.yaml, then apply this once:  kubectl apply -k deploy/kubernetes/injection
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs:
      app.kubernetes.io/name: training-sidecar
resources:
  - policy.yaml
