# Kubeflow Trainer 2: a runtime that carries the label, and a TrainJob that uses it and so needs nothing of ours.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: watched-torch
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      failurePolicy:
        maxRestarts: 2
        rules:
          - name: ruined # the Job's podFailurePolicy saw exit code 70
            action: FailJobSet
            onJobFailureReasons: [PodFailurePolicy]
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0 # any other failure, exit code 75 included, restarts all nodes together
              podFailurePolicy:
                rules:
                  - action: Ignore # a preemption or a drain uses up no retry
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
                  - action: FailJob # stopped for a failure that would only happen again, such as a NaN loss
                    onExitCodes: {containerName: node, operator: In, values: [70]}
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
                    - name: node
                      image: your-training-image:latest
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
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: injected-trainjob
spec:
  runtimeRef: {kind: TrainingRuntime, name: watched-torch}
  trainer:
    numNodes: 4
    command: [torchrun, train.py] # without a command, the container is left alone
