# `sidecar watch` inside the training container, where it sees the GPUs. docs/kubernetes.md explains it.
# What is marked "yours" stands for your own Job. The rest is what you add to it.
apiVersion: batch/v1
kind: Job
metadata:
  name: wrapped-training
spec:
  backoffLimit: 2
  podFailurePolicy:
    rules:
      - action: Ignore # a preemption or a drain uses up no retry
        onPodConditions: [{type: DisruptionTarget}]
      - action: FailJob # stopped for a failure that would only happen again, such as a NaN loss
        onExitCodes: {containerName: trainer, operator: In, values: [70]}
      - action: Count # stopped for a failure that a retry may cure, such as a stall
        onExitCodes: {containerName: trainer, operator: In, values: [75]}
  template:
    metadata:
      labels:
        training-sidecar/scrape: "true"
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 105 # 30 for the trainer, and 75 for deliveries and a last scrape
      securityContext: # yours: any user will do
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
      containers:
        - name: trainer
          image: your-training-image:latest # yours
          command: [/opt/sidecar/bin/sidecar, watch, --]
          args: [python, train.py] # yours, with the image's ENTRYPOINT in front if it has one
          env:
            - {name: SIDECAR_NAME, valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}}
            - {name: SIDECAR_K8S_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: SIDECAR_K8S_POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: SIDECAR_K8S_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - name: SIDECAR_LABEL # put your own name for the user
              value: namespace=$(SIDECAR_K8S_NAMESPACE),pod=$(SIDECAR_K8S_POD),node=$(SIDECAR_K8S_NODE),job_name=$(SIDECAR_NAME),job_id=$(SIDECAR_NAME),user=$(SIDECAR_K8S_NAMESPACE)
            - {name: SIDECAR_LISTEN, value: "0.0.0.0:9743"}
            - {name: SIDECAR_STATE_DIR, value: /run/sidecar}
            - {name: SIDECAR_TERMINATION_LOG, value: /dev/termination-log}
            # Leave this out, and the job is never touched.
            - {name: SIDECAR_STOP_ON, value: "nan_loss,dataloader_stall,hang"}
            - {name: SIDECAR_STOP_AFTER, value: "900"} # a stall pages at once, but has 15 minutes to clear
          ports:
            - {name: sidecar-metrics, containerPort: 9743}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm} # yours
            - {name: sidecar-tool, mountPath: /opt/sidecar, readOnly: true}
            - {name: sidecar-state, mountPath: /run/sidecar}
          resources: # yours (4 cores and 16Gi here), plus 100m and 192Mi
            requests: {cpu: 4100m, memory: 16576Mi, nvidia.com/gpu: 1}
            limits: {cpu: 4100m, memory: 16576Mi, nvidia.com/gpu: 1}
          securityContext: # yours
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        # Yours, for data loaders and NCCL: a container's own /dev/shm holds 64Mi. What is used counts as the trainer's memory.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
        # No sizeLimit: on a disk, the kubelet enforces it by evicting the Pod.
        - {name: sidecar-tool, emptyDir: {}}
        - {name: sidecar-state, emptyDir: {}}
