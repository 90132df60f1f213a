apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: training-sidecar
spec:
  failurePolicy: Ignore # if an expression fails, the Pod is admitted as it was
  reinvocationPolicy: Never
  matchConstraints:
    objectSelector:
      matchLabels:
        training-sidecar/inject: "true"
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  variables:
    - name: image # yours: every node must be able to pull it
      expression: "'training-sidecar:0.1.0'"

    - name: labels
      expression: object.metadata.labels
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
    - name: allContainers
      expression: object.spec.?initContainers.orValue([]) + object.spec.containers

    # The trainer is the container that the annotation names; else the first with a GPU, a usual name, or at all.
    - name: candidates
      expression: >-
        'training-sidecar/container' in variables.annotations
        ? object.spec.containers.filter(c, c.name == variables.annotations['training-sidecar/container'])
        : object.spec.containers.filter(c, c.?resources.?limits.orValue({}).exists(key, key.matches('/(gpu|mig-)')))
          + object.spec.containers.filter(c, c.name in ['trainer', 'node', 'pytorch', 'tensorflow'])
          + object.spec.containers
    - name: trainer
      expression: variables.candidates[0]
    - name: path
      expression: >-
        '/spec/containers/' + string(object.spec.containers.map(c, string(c.name)).indexOf(string(variables.trainer.name)))
    - name: limits
      expression: variables.trainer.?resources.?limits.orValue({})
    - name: requests
      expression: variables.trainer.?resources.?requests.orValue({})
    - name: env
      expression: variables.trainer.?env.orValue([])

    # Why the Pod is left alone, or empty. Each case would otherwise be wrapped twice, be refused, or be harmed.
    - name: obstacle
      expression: >-
        size(variables.candidates) == 0
        ? 'the annotation training-sidecar/container names no container'
        : (variables.trainer.?command.orValue([]) + variables.trainer.?args.orValue([])).map(word, string(word)).join(' ')
            .matches('(^|[\\s/;&])sidecar(-capture|\\s+watch)\\s')
        ? 'the container ' + variables.trainer.name + ' is wrapped already'
        : size(variables.trainer.?command.orValue([])) == 0
        ? 'the container ' + variables.trainer.name + ' has no command, and the ENTRYPOINT of its image cannot be seen from here'
        : object.spec.?os.?name.orValue('linux') != 'linux'
          || object.spec.?nodeSelector[?'kubernetes.io/os'].orValue('linux') != 'linux'
        ? 'the tool needs Linux'
        : variables.allContainers.exists(c, c.name == 'install-sidecar')
          || object.spec.?volumes.orValue([]).exists(v, v.name in ['sidecar-tool', 'sidecar-state'])
        ? 'one of the names install-sidecar, sidecar-tool and sidecar-state is taken'
        : variables.trainer.?volumeMounts.orValue([]).exists(m, m.mountPath.matches('^/(opt(/sidecar(/.*)?)?|run(/sidecar(/.*)?)?)/?$'))
        ? 'a volume is mounted in the way of /opt/sidecar or /run/sidecar'
        : quantity(variables.limits[?'memory'].orValue('1Ti')).isLessThan(quantity('256Mi'))
          || quantity(variables.limits[?'ephemeral-storage'].orValue('1Ti')).isLessThan(quantity('512Mi'))
        ? 'a limit below 256Mi of memory or 512Mi of ephemeral storage leaves no room for the tool'
        : ''

    # The metrics port is the trainer's own `sidecar-metrics`, else 9743 if that is surely free. On the host's network,
    # a declared port would keep a second Pod off the node.
    - name: ownPorts
      expression: variables.trainer.?ports.orValue([]).filter(p, p.?name.orValue('') == 'sidecar-metrics')
    - name: addsPort
      expression: >-
        !object.spec.?hostNetwork.orValue(false) && !variables.allContainers.exists(c,
          c.?ports.orValue([]).exists(p, p.containerPort == 9743 || p.?name.orValue('') == 'sidecar-metrics'))
    - name: listen
      expression: >-
        size(variables.ownPorts) > 0 ? '0.0.0.0:' + string(variables.ownPorts[0].containerPort)
        : variables.addsPort ? '0.0.0.0:9743'
        : 'off'

    # The name that all Pods of one run share. Kubeflow's TrainJob runs as a JobSet of the same name.
    - name: jobName
      expression: >-
        variables.labels[?'jobset.sigs.k8s.io/jobset-name']
          .or(variables.labels[?'training.kubeflow.org/job-name'])
          .or(variables.labels[?'batch.kubernetes.io/job-name'])
          .orValue('$(SIDECAR_K8S_POD)')
    # A controller's Pod does not say who submitted the workload.
    - name: user
      expression: >-
        variables.labels[?'training-sidecar/user'].orValue(
          !has(object.metadata.ownerReferences) && request.userInfo.username.matches('^[\\w.@:+-]+$')
          && !request.userInfo.username.startsWith('system:')
          ? request.userInfo.username : '$(SIDECAR_K8S_NAMESPACE)')
    - name: identity
      expression: >-
        'namespace=$(SIDECAR_K8S_NAMESPACE),pod=$(SIDECAR_K8S_POD),node=$(SIDECAR_K8S_NODE)'
        + ',job_name=' + variables.jobName + ',job_id=' + variables.jobName + ',user=' + variables.user
        + variables.labels[?'batch.kubernetes.io/job-completion-index'].optMap(n, ',node_rank=' + n).orValue('')
        + variables.labels[?'jobset.sigs.k8s.io/restart-attempt'].optMap(n, ',attempt=' + n).orValue('')

    - name: fields
      expression: >-
        {'SIDECAR_K8S_NAMESPACE': 'metadata.namespace', 'SIDECAR_K8S_POD': 'metadata.name', 'SIDECAR_K8S_NODE': 'spec.nodeName'}
    - name: settings
      expression: >-
        {
          'SIDECAR_NAME': string(variables.jobName),
          'SIDECAR_LABEL': string(variables.identity),
          'SIDECAR_LISTEN': string(variables.listen),
          'SIDECAR_STATE_DIR': '/run/sidecar',
          'SIDECAR_TERMINATION_LOG': variables.trainer.?terminationMessagePath.orValue('') == '/dev/termination-log'
            ? '/dev/termination-log' : ''
        }

    # The installer takes the trainer's CPU and memory, so the Pod's requests, quota and QoS class stay as they were.
    # It passes the `restricted` policy by itself, whatever the Pod's own securityContext says.
    - name: trainersUser
      expression: variables.trainer.?securityContext.?runAsUser.or(object.spec.?securityContext.?runAsUser).orValue(0)
    - name: copiedResources
      expression: "['cpu', 'memory', 'ephemeral-storage']"
    - name: installer
      expression: >-
        {
          'name': dyn('install-sidecar'),
          'image': dyn(variables.image),
          'command': dyn(['sidecar-install', '/volume']),
          'volumeMounts': dyn([{'name': 'sidecar-tool', 'mountPath': '/volume'}]),
          'resources': dyn({
            'requests': variables.requests.transformMap(key, amount, key in variables.copiedResources, amount),
            'limits': variables.limits.transformMap(key, amount, key in variables.copiedResources, amount)
          }),
          'securityContext': dyn({
            'runAsNonRoot': dyn(true),
            'runAsUser': dyn(variables.trainersUser == 0 ? 65532 : variables.trainersUser),
            'allowPrivilegeEscalation': dyn(false),
            'readOnlyRootFilesystem': dyn(true),
            'capabilities': dyn({'drop': ['ALL']}),
            'seccompProfile': dyn({'type': 'RuntimeDefault'})
          })
        }

    - name: note
      expression: >-
        variables.obstacle != '' ? 'skipped: ' + variables.obstacle
        : 'wrapped: ' + variables.trainer.name
          + (variables.listen == 'off' ? ', with no metrics: give it a free port named sidecar-metrics' : '')

  # One patch, so that a Pod is never left half changed.
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: |
          (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
          + [JSONPatch{op: 'add', path: '/metadata/annotations/training-sidecar~1injection', value: variables.note}]
          + (variables.obstacle != '' ? [] :

            // The lists that are added to must exist.
            ['initContainers', 'volumes'].filter(field, !(field in object.spec)).map(field,
              JSONPatch{op: 'add', path: '/spec/' + field, value: []})
            + ['env', 'volumeMounts', 'ports'].filter(field, !(field in variables.trainer)).map(field,
              JSONPatch{op: 'add', path: variables.path + '/' + field, value: []})

            // The tool, and the command that runs it.
            + [
              JSONPatch{op: 'add', path: '/spec/initContainers/0', value: variables.installer},
              JSONPatch{op: 'add', path: '/spec/volumes/-', value: {'name': dyn('sidecar-tool'), 'emptyDir': dyn({})}},
              JSONPatch{op: 'add', path: '/spec/volumes/-', value: {'name': dyn('sidecar-state'), 'emptyDir': dyn({})}},
              JSONPatch{op: 'add', path: variables.path + '/volumeMounts/-',
                value: {'name': dyn('sidecar-tool'), 'mountPath': dyn('/opt/sidecar'), 'readOnly': dyn(true)}},
              JSONPatch{op: 'add', path: variables.path + '/volumeMounts/-',
                value: {'name': 'sidecar-state', 'mountPath': '/run/sidecar'}},
              JSONPatch{op: 'replace', path: variables.path + '/command',
                value: ['/opt/sidecar/bin/sidecar', 'watch', '--'] + variables.trainer.command.map(word, string(word))}
            ]

            // The trainer's own variables win, and its own labels go after ours. Each new variable is put in front,
            // so the fields, which the settings refer to, are added last.
            + variables.env.transformList(i, entry, entry.name == 'SIDECAR_LABEL' && has(entry.value),
              JSONPatch{op: 'replace', path: variables.path + '/env/' + string(i) + '/value',
                value: variables.identity + ',' + entry.value})
            + variables.settings.filter(name, !variables.env.exists(entry, entry.name == name)).map(name,
              JSONPatch{op: 'add', path: variables.path + '/env/0', value: {'name': name, 'value': variables.settings[name]}})
            + variables.fields.filter(name, !variables.env.exists(entry, entry.name == name)).map(name,
              JSONPatch{op: 'add', path: variables.path + '/env/0',
                value: {'name': dyn(name), 'valueFrom': dyn({'fieldRef': {'fieldPath': variables.fields[name]}})}})

            // What the PodMonitor looks for.
            + (!variables.addsPort ? [] : [JSONPatch{op: 'add', path: variables.path + '/ports/-',
                value: {'name': dyn('sidecar-metrics'), 'containerPort': dyn(9743)}}])
            + (variables.listen == 'off' || 'training-sidecar/scrape' in variables.labels ? []
              : [JSONPatch{op: 'add', path: '/metadata/labels/training-sidecar~1scrape', value: 'true'}])
          )
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: training-sidecar
spec:
  policyName: training-sidecar
