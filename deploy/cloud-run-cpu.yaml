# Cloud Run on a CPU, for 124M. Fill in IMAGE and ACCOUNT: see docs/deploy.md.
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
    spec:
      serviceAccountName: ACCOUNT
      containerConcurrency: 16
      timeoutSeconds: 300
      containers:
      - image: IMAGE
        ports:
        - name: http1
          containerPort: 8080
        env:
        - name: GPT2RUN_THREADS
          value: '2'
        - name: GPT2RUN_DEVICE
          value: cpu
        - name: GPT2RUN_MAX_BATCH
          value: '16'
        resources:
          limits:
            cpu: '2'
            memory: 1Gi
        livenessProbe:
          httpGet:
            path: /health
            port: 8080
          periodSeconds: 30
          timeoutSeconds: 10
          failureThreshold: 3
