# One to four GPU pods. Headrace asks Serve for replicas, and Ray's autoscaler asks KubeRay for their pods.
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
                replicas: 1
                max_replicas: 4
      - { op: add, path: /spec/rayClusterConfig/enableInTreeAutoscaling, value: true }
      - { op: add, path: /spec/rayClusterConfig/autoscalerOptions, value: { idleTimeoutSeconds: 120 } }
      - { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/replicas, value: 1 }
      - { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas, value: 1 }
      - { op: replace, path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas, value: 4 }
