"""A run as a JobSet: a Job for each slice, with a pod for each host."""

import json
import os
from argparse import Namespace
from typing import Any

from horizonlm_base.errors import UserError, log
from configs.schema import RunConfig
from tools.kubernetes import pod
from tools.kubernetes.nodes import GPU_RESOURCE, Nodes, choose_nodes
from tools.launching import (
    as_recipe,
    check_devices,
    check_mirror,
    config_for_workers,
    is_bucket,
    is_under,
    task_folders_outside,
)
from tools.resource_names import is_dns_label, name_for_run
from tools.tpu.files import is_on_the_hub
from trainers.storage.input_places import input_keys

_JOB, _CONTAINER, _PORT = "w", "trainer", 8476
_LONGEST_NAME = 45  # a pod's name adds the Job's, two indexes and a suffix, within 63 characters
_SECONDS_TO_SAVE = 600


def describe_jobset(options: Namespace) -> dict[str, Any]:
    claim, _, mount = (options.volume or "").partition(":")
    if options.volume and not (claim and os.path.isabs(mount)):
        raise UserError(f"--volume takes a claim and an absolute path, as in my-claim:/shared, not {options.volume}.")
    nodes = choose_nodes(options)
    config = config_for_workers(options.overrides, options.bucket, mount or None, "--secret")
    check_devices(config, options.tpu or options.gpu, nodes.devices, nodes.slices * nodes.hosts)
    _check_config(config, nodes, mount or None)
    if not is_dns_label(name := options.name or name_for_run(config.name, _LONGEST_NAME), _LONGEST_NAME):
        raise UserError(f"--name takes up to {_LONGEST_NAME} lower-case letters, digits and inner hyphens.")
    # A Job ends for this reason only when one of its pods was disrupted.
    preempted = {"name": "preempted", "action": "RestartJobSetAndIgnoreMaxRestarts"}
    preempted_rule = preempted | {"onJobFailureReasons": ["PodFailurePolicy"]}
    one_pool_a_slice = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
    job = _job(nodes, _pod(options, config, nodes, name, claim, mount))
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {"name": name} | ({"annotations": one_pool_a_slice} if options.tpu and nodes.hosts > 1 else {}),
        "spec": {
            "failurePolicy": {"maxRestarts": options.max_failures - 1, "rules": [preempted_rule]},
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "replicatedJobs": [{"name": _JOB, "replicas": nodes.slices, "template": {"spec": job}}],
        },
    }


def _job(nodes: Nodes, pod_spec: dict[str, Any]) -> dict[str, Any]:
    stopped = {"containerName": _CONTAINER, "operator": "In", "values": [pod.STOPPED]}
    rules = [
        {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "FailJob", "onExitCodes": stopped},
    ]
    return {
        "completionMode": "Indexed",
        "parallelism": nodes.hosts,
        "completions": nodes.hosts,
        "backoffLimit": 0,  # the hosts can only start again together
        "podFailurePolicy": {"rules": rules},
        "template": {"spec": pod_spec},
    }


def _pod(options: Namespace, config: RunConfig, nodes: Nodes, name: str, claim: str, mount: str) -> dict[str, Any]:
    # Kubernetes would expand $(NAME) in a value, so the recipe travels as a JSON string with no dollar sign.
    recipe = json.dumps(as_recipe(config.to_dict(), config.provenance)).replace("$", "\\u0024")
    variables: list[dict[str, Any]] = [{"name": pod.RECIPE, "value": recipe}]
    if nodes.resource == GPU_RESOURCE:  # GKE itself tells a TPU's hosts of each other
        index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
        variables += [
            {"name": "JAX_COORDINATOR_ADDRESS", "value": f"{name}-{_JOB}-0-0.{name}:{_PORT}"},
            {"name": "JAX_NUM_PROCESSES", "value": str(nodes.hosts)},
            {"name": "JAX_PROCESS_ID", "valueFrom": index},
        ]
    volumes: dict[str, dict[str, Any]] = {"/dev/shm": {"name": "shared-memory", "emptyDir": {"medium": "Memory"}}}
    volumes |= {mount: {"name": "shared", "persistentVolumeClaim": {"claimName": claim}}} if claim else {}
    container = {
        "name": _CONTAINER,
        "image": options.image,
        "command": ["python", "-m", pod.__name__],
        "env": variables,
        "envFrom": [{"secretRef": {"name": secret}} for secret in options.secret],
        "resources": {"limits": {nodes.resource: str(nodes.chips)}},
        "volumeMounts": [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()],
    }
    account = {"serviceAccountName": options.service_account} if options.service_account else {}
    return {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": _SECONDS_TO_SAVE,
        **account,
        **nodes.placement,
        "containers": [container],
        "volumes": list(volumes.values()),
    }


def _check_config(config: RunConfig, nodes: Nodes, mount: str | None) -> None:
    if config.distributed.process_id is not None or config.distributed.coordinator_address:
        raise UserError(
            "The JobSet tells each pod its place. Leave out distributed.process_id and coordinator_address."
        )
    if not (is_bucket(run_dir := config.trainer.run_dir) or is_under(run_dir, mount)):
        raise UserError(
            f"A pod's disk ends with the pod, so the run folder cannot be {run_dir}. Add --bucket gs://bucket/folder, "
            "or give --volume CLAIM:DIR and a trainer.run_dir under it."
        )
    check_mirror(config, mount)
    for key, section, name in input_keys(config.to_dict()):
        text = section[name]
        if not (is_bucket(text) or text.startswith("builtin:") or is_on_the_hub(text) or is_under(text, mount)):
            log.warning(f"{key}={text} is a local path, and nothing is shipped. The image must hold it.")
    for folder in task_folders_outside(config, mount):
        log.warning(f"trainer.tasks.include_path has {folder}, and nothing is shipped. The image must hold it.")
    if nodes.slices > 1 and config.mesh.data_axis_size == 1:
        log.warning(
            f"Weights will cross the slow links between slices; mesh.data_axis_size={nodes.slices} avoids that."
        )
