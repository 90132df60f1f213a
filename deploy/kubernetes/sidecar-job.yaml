# `sidecar attach` in a container of its own, which outlives the trainer. docs/kubernetes.md explains it.
# What is marked "yours" stands for your own Job. The rest is what you add to it. Needs Kubernetes 1.29 or later.
apiVersion: batch/v1
kind: Job
metadata:
  name: sidecar-training
spec:
  backoffLimit: 2 # yours
  template:
    metadata:
      labels:
        training-sidecar/scrape: "true"
    spec:
      restartPolicy: Never # one sidecar watches one attempt
      shareProcessNamespace: true
      terminationGracePeriodSeconds: 105 # 30 for the trainer, and 75 for deliveries and a last scrape
      securityContext: # yours: any user will do, but the sidecar sees most when it is the trainer's
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: install-sidecar
          image: training-sidecar:0.1.0
          command: [sidecar-install, /volume]
          volumeMounts:
            - {name: sidecar-tool, mountPath: /volume}
          resources: # room for the whole copy, on nodes that keep emptyDirs in memory
            requests: {cpu: "1", memory: 256Mi}
            limits: {cpu: "1", memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        # It has no probes: a startup probe would hold up the trainer, and a readiness probe the whole Pod.
        - name: sidecar
          image: training-sidecar:0.1.0
          restartPolicy: Always
          args: [attach, --stay, --captured, /run/sidecar-capture]
          env:
            - {name: SIDECAR_NAME, valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}}
            - {name: SIDECAR_K8S_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: SIDECAR_K8S_POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: SIDECAR_K8S_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - name: SIDECAR_LABEL # put your own name for the user
              value: namespace=$(SIDECAR_K8S_NAMESPACE),pod=$(SIDECAR_K8S_POD),node=$(SIDECAR_K8S_NODE),job_name=$(SIDECAR_NAME),job_id=$(SIDECAR_NAME),user=$(SIDECAR_K8S_NAMESPACE)
            - {name: SIDECAR_LISTEN, value: "0.0.0.0:9743"}
            - {name: SIDECAR_TERMINATION_LOG, value: /dev/termination-log}
          terminationMessagePolicy: FallbackToLogsOnError # shows a wrong setting in `kubectl describe`
          ports:
            - {name: sidecar-metrics, containerPort: 9743}
          volumeMounts:
            - {name: sidecar-capture, mountPath: /run/sidecar-capture, readOnly: true}
            - {name: sidecar-state, mountPath: /tmp}
          resources:
            requests: {cpu: 250m, memory: 192Mi}
            limits: {cpu: 250m, memory: 192Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      containers:
        - name: trainer
          image: your-training-image:latest # yours
          command: [/opt/sidecar/bin/sidecar-capture, /run/sidecar-capture, --]
          args: [python, train.py] # yours, with the image's ENTRYPOINT in front if it has one
          volumeMounts:
            - {name: shm, mountPath: /dev/shm} # yours
            - {name: sidecar-tool, mountPath: /opt/sidecar, readOnly: true}
            - {name: sidecar-capture, mountPath: /run/sidecar-capture}
          resources: # yours (4 cores and 16Gi here), plus 80Mi
            requests: {cpu: "4", memory: 16464Mi, nvidia.com/gpu: 1}
            limits: {cpu: "4", memory: 16464Mi, nvidia.com/gpu: 1}
          securityContext: # yours
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        # Yours, for data loaders and NCCL: a container's own /dev/shm holds 64Mi. What is used counts as the trainer's memory.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
        # In memory, so that a slow or full disk neither holds up the trainer nor hides its last words.
        - {name: sidecar-capture, emptyDir: {medium: Memory, sizeLimit: 64Mi}}
        # No sizeLimit: on a disk, the kubelet enforces it by evicting the Pod.
        - {name: sidecar-tool, emptyDir: {}}
        - {name: sidecar-state, emptyDir: {}}
