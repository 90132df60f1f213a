# A Job that the injection policy wraps. Only the label is needed; SIDECAR_STOP_ON and podFailurePolicy are optional.
apiVersion: batch/v1
kind: Job
metadata:
  name: injected-training
spec:
  backoffLimit: 2 # for any other failure, exit code 75 included
  podFailurePolicy:
    rules:
      - action: Ignore # a preemption or a drain uses up no retry
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob # stopped for a failure that would only happen again, such as a NaN loss
        onExitCodes: {containerName: trainer, operator: In, values: [70]}
  template:
    metadata:
      labels:
        training-sidecar/inject: "true"
    spec:
      restartPolicy: Never # podFailurePolicy needs this
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: your-training-image:latest
          command: [python, train.py]
          env:
            # Leave this out, and the job is never touched.
            - {name: SIDECAR_STOP_ON, value: "nan_loss,dataloader_stall,hang"}
            - {name: SIDECAR_STOP_AFTER, value: "900"} # a stall pages at once, but has 15 minutes to clear
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
          resources:
            limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        # For data loaders and NCCL: a container's own /dev/shm holds 64Mi. What is used counts as the trainer's memory.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
