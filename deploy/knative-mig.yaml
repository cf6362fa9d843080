# Knative on GKE, a seventh of an A100 for each pod. Fill in IMAGE: see docs/reference/gke.md.
# `make manifests` writes this file.
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: gpt2run
  labels:
    networking.knative.dev/visibility: cluster-local
spec:
  template:
    metadata:
      annotations:
        autoscaling.knative.dev/metric: concurrency
        autoscaling.knative.dev/target: '16'
        autoscaling.knative.dev/target-utilization-percentage: '100'
        autoscaling.knative.dev/target-burst-capacity: '-1'
        autoscaling.knative.dev/min-scale: '0'
        autoscaling.knative.dev/max-scale: '7'
        autoscaling.knative.dev/scale-down-delay: 5m
        serving.knative.dev/progress-deadline: 1800s
    spec:
      containerConcurrency: 96
      timeoutSeconds: 300
      enableServiceLinks: false
      automountServiceAccountToken: false
      nodeSelector:
        cloud.google.com/gke-accelerator: nvidia-tesla-a100
        cloud.google.com/gke-gpu-partition-size: 1g.5gb
      containers:
      - image: IMAGE
        ports:
        - name: http1
          containerPort: 8080
        env:
        - name: GPT2RUN_THREADS
          value: '1'
        - name: GPT2RUN_TRUSTED_PROXIES
          value: '3'
        - name: GPT2RUN_DEVICE
          value: gpu
        - name: GPT2RUN_MAX_BATCH
          value: '16'
        - name: GPT2RUN_MAX_QUEUE
          value: '64'
        - name: GPT2RUN_API_KEYS
          valueFrom:
            secretKeyRef:
              name: gpt2run
              key: api-keys
              optional: true
        - name: GPT2RUN_LINK_KEY
          valueFrom:
            secretKeyRef:
              name: gpt2run
              key: link-key
              optional: true
        envFrom:
        - configMapRef:
            name: gpt2run-settings
            optional: true
        resources:
          requests:
            cpu: '1'
            memory: 6Gi
          limits:
            memory: 6Gi
            nvidia.com/gpu: '1'
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          seccompProfile:
            type: RuntimeDefault
        startupProbe:
          httpGet:
            path: /ready
            port: 8080
          periodSeconds: 2
          timeoutSeconds: 1
          failureThreshold: 300
        readinessProbe:
          httpGet:
            path: /ready
            port: 8080
        livenessProbe:
          httpGet:
            path: /health
            port: 8080
          periodSeconds: 30
          timeoutSeconds: 10
          failureThreshold: 3
