apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: headrace

resources:
  - namespace.yaml
  - model-cache.yaml
  - jaeger.yaml
  - rayservice.yaml

images:
  # Set newName to wherever you pushed k8s/Dockerfile's image.
  - name: headrace
    newTag: 0.1.0

# Lets the image and the generated names reach into a RayService.
configurations:
  - rayservice-fields.yaml

secretGenerator:
  - name: headrace-secrets
    envs: [secrets.env]

configMapGenerator:
  - name: headrace-environment
    envs: [environment.env]
  - name: jaeger
    files: [jaeger-config.yaml]
  - name: headrace-dashboard
    files: [grafana-dashboard.json]
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"
