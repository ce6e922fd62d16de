# A trial on one node without a GPU: two replicas of a small model in one pod, with every request traced.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

configMapGenerator:
  - name: headrace-environment
    namespace: headrace
    behavior: merge
    literals: [OMP_NUM_THREADS=1, OTEL_TRACES_SAMPLER_ARG=1]

patches:
  - target: { kind: PersistentVolumeClaim }
    patch: |
      - { op: replace, path: /spec/accessModes, value: [ReadWriteOnce] }
      - { op: replace, path: /spec/resources/requests/storage, value: 5Gi }
  - target: { kind: RayService }
    patch: |
      - op: replace
        path: /spec/serveConfigV2
        value: |
          proxy_location: EveryNode
          http_options: {host: 0.0.0.0, port: 8000}
          logging_config: {enable_access_log: false}
          applications:
            - name: headrace
              import_path: headrace:build_app
              route_prefix: /
              args:
                model: HuggingFaceTB/SmolLM2-135M-Instruct
                device: cpu
                dtype: float32
                resident_layers: 20
                replicas: 2
      - { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 1 }
      - { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 1 }
      - { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 1 }
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
        value:
          requests: { cpu: "2", memory: 7Gi }
          limits: { cpu: "2", memory: 7Gi }
