"""The nodes that a JobSet asks for, and how its pods find them."""

from argparse import Namespace
from typing import Any, NamedTuple

from horizonlm_base.errors import UserError
from sharding.chips import GPUS, TPUS, split_name

_GKE = "cloud.google.com"
TPU_RESOURCE, GPU_RESOURCE = "google.com/tpu", "nvidia.com/gpu"


class Nodes(NamedTuple):
    slices: int
    hosts: int
    """Of one slice. All GPU nodes count as one."""
    resource: str
    chips: int
    """Of one host."""
    devices: int
    """As JAX counts them, in all."""
    placement: dict[str, Any]
    """Keys of a pod's spec."""


def choose_nodes(options: Namespace) -> Nodes:
    if any("=" not in label for label in options.node_selector):
        raise UserError("--node-selector takes a label and its value, as in cloud.google.com/reservation-name=mine.")
    labels = dict(label.split("=", 1) for label in options.node_selector)
    nodes = _tpu_nodes(options) if options.tpu else _gpu_nodes(options, is_selected=bool(labels))
    spot = {f"{_GKE}/gke-spot": "true"} if options.spot else {}
    tolerations = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in (nodes.resource, *spot)]
    selector = nodes.placement.get("nodeSelector", {}) | spot | labels
    return nodes._replace(placement=nodes.placement | {"nodeSelector": selector, "tolerations": tolerations})


def _tpu_nodes(options: Namespace) -> Nodes:
    generation, size = split_name(options.tpu)
    if not (tpu := TPUS.get(generation)):
        raise UserError(f"Unknown --tpu {options.tpu}. Give one of {', '.join(TPUS)} and a size, as in v5e-16.")
    if size is None or size not in tpu.slices:
        sizes = ", ".join(f"{generation}-{size}" for size in tpu.slices)
        raise UserError(f"There is no {options.tpu}. Give one of {sizes}; --slices takes several.")
    if options.gpus_per_node:
        raise UserError("--gpus-per-node has no effect with --tpu. Leave it out.")
    slices, hosts, chips = options.slices or 1, tpu.hosts(size), size // tpu.cores
    selector = {f"{_GKE}/gke-tpu-accelerator": tpu.chip.gke_names[0], f"{_GKE}/gke-tpu-topology": tpu.slices[size]}
    return Nodes(slices, hosts, TPU_RESOURCE, chips // hosts, slices * chips * tpu.devices, {"nodeSelector": selector})


def _gpu_nodes(options: Namespace, is_selected: bool) -> Nodes:
    kind, count = split_name(options.gpu)
    if not count or not (chip := GPUS.get(kind)):
        raise UserError(f"Unknown --gpu {options.gpu}. Give one of {', '.join(GPUS)} and a number, as in h100-16.")
    if options.slices:
        raise UserError("--slices has no effect with --gpu, whose number counts all GPUs. Leave it out.")
    if count % (each := options.gpus_per_node or min(count, 8)):
        raise UserError(f"{count} GPUs do not fill nodes of {each}. Change that number, or --gpus-per-node.")
    names = {f"{_GKE}/gke-accelerator": chip.gke_names, f"{GPU_RESOURCE}.product": chip.product_names}
    either = [
        {"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}
        for key, values in names.items()
        if values
    ]
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": either}}}
    return Nodes(1, count // each, GPU_RESOURCE, each, count, {} if is_selected else {"affinity": affinity})
