"""A CronJob that starts a KubeRay job each night, on a Ray cluster that lasts as long as the run."""

import shlex
from collections.abc import Mapping
from typing import Any

import yaml

import pipeline
from pipeline.config import Config
from pipeline.errors import require
from pipeline.operations.schedule import checked, date_option, refuse_credentials, slug, variables

_FOLDER = "/etc/policyloop"
_KUBECTL = "registry.k8s.io/kubectl:v1.33.0"
_RBAC = "rbac.authorization.k8s.io"


def kubernetes(config: Config, given: Mapping[str, Any], when: str, image: str | None) -> str:
    """`given` is the config's contents. Credentials come from a Secret with the same name as the rest."""
    name, carried = slug(config), variables(("MLFLOW_TRACKING_URI", "AWS_ENDPOINT_URL", "AWS_DEFAULT_REGION"))
    uri = config.tracking.uri or carried.get("MLFLOW_TRACKING_URI", "sqlite:")
    require(
        all("://" in place for places in config.places.values() for place in places) and not uri.startswith("sqlite:"),
        "pods keep nothing, so on Kubernetes output and logs.path must be URLs such as s3://bucket/folder, "
        "and tracking.uri a server's.",
    )
    refuse_credentials({**carried, **given})
    job = _ray_job(config, name, image or f"policyloop:{pipeline.__version__}", carried)
    starter = _pod(name, {"name": "start", "image": _KUBECTL, "args": ["create", "-f", f"{_FOLDER}/rayjob.yaml"]})
    starter["spec"] |= {"serviceAccountName": name, "restartPolicy": "OnFailure"}
    objects: dict[tuple[str, str], dict[str, Any]] = {
        ("v1", "ConfigMap"): {"data": {"config.yaml": _text(dict(given)), "rayjob.yaml": _text(job)}},
        ("v1", "ServiceAccount"): {},
        (f"{_RBAC}/v1", "Role"): {"rules": [{"apiGroups": ["ray.io"], "resources": ["rayjobs"], "verbs": ["create"]}]},
        (f"{_RBAC}/v1", "RoleBinding"): {
            "subjects": [{"kind": "ServiceAccount", "name": name}],
            "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": name},
        },
        ("batch/v1", "CronJob"): {
            "spec": {
                "schedule": checked(when),
                "timeZone": "Etc/UTC",
                "concurrencyPolicy": "Forbid",
                "jobTemplate": {"spec": {"template": starter}},
            }
        },
    }
    return "---\n".join(
        _text({"apiVersion": version, "kind": kind, "metadata": {"name": name}, **body})
        for (version, kind), body in objects.items()
    )


def _ray_job(config: Config, name: str, image: str, carried: dict[str, str]) -> dict[str, Any]:
    def node(**limits: object) -> dict[str, Any]:
        env = [{"name": key, "value": value.replace("$", "$$")} for key, value in carried.items()]
        secrets = [{"secretRef": {"name": name, "optional": True}}]
        return _pod(
            name, {"name": "ray", "image": image, "env": env, "envFrom": secrets, "resources": {"limits": limits}}
        )

    workers, gpu = config.train.workers, {"nvidia.com/gpu": 1} if config.train.device == "cuda" else {}
    memory = f"{4096 + 2 * int(config.train.pool_mb)}Mi"
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {"generateName": f"{name}-"},
        "spec": {
            "entrypoint": shlex.join(
                ["policyloop", "run", f"{_FOLDER}/config.yaml", "cluster.ray=auto", *date_option(config)]
            ),
            "backoffLimit": 2,
            "shutdownAfterJobFinishes": True,
            "ttlSecondsAfterFinished": 600,
            "rayClusterSpec": {
                # The head runs the driver, and Spark unless there is a master.
                "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": node(cpu=4, memory="16Gi")},
                "workerGroupSpecs": [
                    {
                        "groupName": "workers",
                        **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), workers),
                        "rayStartParams": {},
                        "template": node(cpu=config.cluster.cpus_per_worker, memory=memory, **gpu),
                    }
                ],
            },
        },
    }


def _pod(name: str, container: dict[str, Any]) -> dict[str, Any]:
    mounted = container | {"volumeMounts": [{"name": "config", "mountPath": _FOLDER}]}
    return {"spec": {"containers": [mounted], "volumes": [{"name": "config", "configMap": {"name": name}}]}}


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def _text(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=120)
