# One Jaeger that keeps recent traces in memory.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaeger
spec:
  selector:
    matchLabels:
      app: jaeger
  template:
    metadata:
      labels:
        app: jaeger
    spec:
      enableServiceLinks: false
      containers:
        - name: jaeger
          image: jaegertracing/jaeger:2.8.0
          args: [--config, /etc/jaeger/jaeger-config.yaml]
          ports:
            - { name: otlp-http, containerPort: 4318 }
            - { name: ui, containerPort: 16686 }
          readinessProbe:
            tcpSocket: { port: otlp-http }
          livenessProbe:
            httpGet: { path: /, port: ui }
            initialDelaySeconds: 15
          resources:
            requests: { cpu: 100m, memory: 512Mi }
            limits: { memory: 2Gi }
          volumeMounts:
            - { name: config, mountPath: /etc/jaeger }
      volumes:
        - name: config
          configMap: { name: jaeger }
---
apiVersion: v1
kind: Service
metadata:
  name: jaeger
spec:
  selector:
    app: jaeger
  ports:
    - { name: otlp-http, port: 4318 }
    - { name: ui, port: 16686 }
