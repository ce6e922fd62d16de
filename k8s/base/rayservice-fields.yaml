images:
  - kind: RayService
    path: spec/rayClusterConfig/headGroupSpec/template/spec/containers/image
  - kind: RayService
    path: spec/rayClusterConfig/workerGroupSpecs/template/spec/containers/image

nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: RayService
        path: spec/rayClusterConfig/headGroupSpec/template/spec/containers/envFrom/configMapRef/name
      - kind: RayService
        path: spec/rayClusterConfig/workerGroupSpecs/template/spec/containers/envFrom/configMapRef/name
  - kind: Secret
    fieldSpecs:
      - kind: RayService
        path: spec/rayClusterConfig/headGroupSpec/template/spec/containers/envFrom/secretRef/name
      - kind: RayService
        path: spec/rayClusterConfig/workerGroupSpecs/template/spec/containers/envFrom/secretRef/name
