"""A service on Knative on GKE, as a manifest."""

from gpt2run.cloud.service.spec import PORT, REQUEST_TIMEOUT_S, Gpu, Manifest, ServiceSpec, probe
from gpt2run.settings import variable

# The gateway, the activator and the queue-proxy each add the address that called them. A published
# service's callers pass the gateway twice, but they have keys, and are told apart by those.
PROXIES = 3


def manifest(service: ServiceSpec) -> Manifest:
    """For `kubectl apply`. The service is cluster-local; deploy/gke.sh publishes it."""
    annotations = {
        "autoscaling.knative.dev/metric": "concurrency",
        "autoscaling.knative.dev/target": f"{service.target:g}",
        # By default Knative aims at 70% of that, and rents another GPU before the batch is full.
        "autoscaling.knative.dev/target-utilization-percentage": "100",
        # This keeps the activator on the path, so that the number of proxies never changes.
        "autoscaling.knative.dev/target-burst-capacity": "-1",
        "autoscaling.knative.dev/min-scale": str(service.min_instances),
        "autoscaling.knative.dev/max-scale": str(service.max_instances),
        # Starting again from no node takes minutes, so a short lull keeps the pod.
        "autoscaling.knative.dev/scale-down-delay": "5m",
        # A new node, its driver, the image and the start-up probe's 600 s.
        "serving.knative.dev/progress-deadline": "1800s",
    }
    spec: Manifest = {
        "containerConcurrency": service.concurrency,
        "timeoutSeconds": REQUEST_TIMEOUT_S,
        "enableServiceLinks": False,  # they would be variables that start with GPT2RUN_
        "automountServiceAccountToken": False,
    }
    if service.gpu:
        spec["nodeSelector"] = _node_labels(service.gpu)
        if service.gpu.sharing == "mps":
            spec["hostIPC"] = True
    spec["containers"] = [_container(service)]
    labels = {"networking.knative.dev/visibility": "cluster-local"}
    return {
        "apiVersion": "serving.knative.dev/v1",
        "kind": "Service",
        "metadata": {"name": service.name, "labels": labels},
        "spec": {"template": {"metadata": {"annotations": annotations}, "spec": spec}},
    }


def settings_map(service: str) -> str:
    return f"{service}-settings"


def _container(service: ServiceSpec) -> Manifest:
    memory = f"{service.memory_gib}Gi"
    secrets = [
        {
            "name": variable(name),
            "valueFrom": {
                "secretKeyRef": {"name": "gpt2run", "key": name.replace("_", "-"), "optional": True}
            },
        }
        for name in ("api_keys", "link_key")
    ]
    variables = [{"name": name, "value": text} for name, text in service.variables(PROXIES).items()]
    return {
        "image": service.image,
        "ports": [{"name": "http1", "containerPort": PORT}],
        "env": [*variables, *secrets],
        # Limits that are kept here outlast `kubectl apply`, which replaces the list above.
        "envFrom": [{"configMapRef": {"name": settings_map(service.name), "optional": True}}],
        "resources": {
            "requests": {"cpu": str(service.cpu), "memory": memory},
            # A CPU limit would throttle a GPU's feeding; without a GPU it sets the thread count.
            "limits": {"memory": memory}
            | ({"nvidia.com/gpu": "1"} if service.gpu else {"cpu": str(service.cpu)}),
        },
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "startupProbe": probe("/ready", period_s=2, timeout_s=1, failures=300),
        # With no period, Knative polls rapidly until the first success.
        "readinessProbe": {"httpGet": {"path": "/ready", "port": PORT}},
        "livenessProbe": probe("/health", period_s=30, timeout_s=10, failures=3),
    }


def _node_labels(gpu: Gpu) -> dict[str, str]:
    labels = {
        "accelerator": gpu.type,
        "gpu-partition-size": gpu.partition,
        "gpu-sharing-strategy": gpu.sharing,
        "max-shared-clients-per-gpu": gpu.sharing and str(gpu.clients),
        "spot": "true" if gpu.spot else None,
    }
    return {f"cloud.google.com/gke-{name}": value for name, value in labels.items() if value}
