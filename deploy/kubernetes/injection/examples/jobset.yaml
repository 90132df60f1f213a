# A JobSet of four nodes that the injection policy wraps. All its Pods report the JobSet's name as their run.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: injected-jobset
spec:
  failurePolicy:
    maxRestarts: 2
    rules:
      - name: ruined # the Job's podFailurePolicy saw exit code 70
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: workers
      template:
        spec:
          completionMode: Indexed
          completions: 4
          parallelism: 4
          backoffLimit: 0 # any other failure, exit code 75 included, restarts all nodes together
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
                  command: [torchrun]
                  args:
                    - --nnodes=4
                    - --nproc-per-node=gpu
                    - --rdzv-backend=c10d
                    - --rdzv-endpoint=injected-jobset-workers-0-0.injected-jobset
                    - train.py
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
