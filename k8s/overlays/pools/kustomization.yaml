# Three GPU pods: two decode, and one computes long prompts and hands their KV over.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../../base

patches:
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
                model: Qwen/Qwen2.5-14B-Instruct
                device: cuda
                replicas: 2
                prefill_replicas: 1
                host_kv: 4GiB
      - { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 3 }
      - { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 3 }
      - { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 3 }
      # A hand-over passes through host KV at both ends, so the pods are sure to have some.
      - { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources/requests/memory, value: 29Gi }
      - { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources/limits/memory, value: 29Gi }
