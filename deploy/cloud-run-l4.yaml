# Cloud Run on an L4. Fill in IMAGE and ACCOUNT: see docs/deploy.md.
# `make manifests` writes this file.
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: gpt2run
spec:
  template:
    metadata:
      annotations:
        autoscaling.knative.dev/minScale: '0'
        autoscaling.knative.dev/maxScale: '3'
        run.googleapis.com/execution-environment: gen2
        run.googleapis.com/startup-cpu-boost: 'true'
        run.googleapis.com/cpu-throttling: 'false'
        run.googleapis.com/gpu-zonal-redundancy-disabled: 'true'
    spec:
      serviceAccountName: ACCOUNT
      containerConcurrency: 32
      timeoutSeconds: 300
      nodeSelector:
        run.googleapis.com/accelerator: nvidia-l4
      containers:
      - image: IMAGE
        ports:
        - name: http1
          containerPort: 8080
        env:
        - name: GPT2RUN_THREADS
          value: '4'
        - name: GPT2RUN_DEVICE
          value: gpu
        - name: GPT2RUN_MAX_BATCH
          value: '32'
        resources:
          limits:
            cpu: '4'
            memory: 16Gi
            nvidia.com/gpu: '1'
        startupProbe:
          httpGet:
            path: /ready
            port: 8080
          periodSeconds: 2
          timeoutSeconds: 1
          failureThreshold: 900
        livenessProbe:
          httpGet:
            path: /health
            port: 8080
          periodSeconds: 30
          timeoutSeconds: 10
          failureThreshold: 3
