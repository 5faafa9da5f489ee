"""What a run says about itself before its first update."""

from horizonlm_base.errors import log
from configs.schema import RunConfig
from models.attention.backends import describe_backend
from sharding import hosts
from trainers.inputs.opening import Inputs
from trainers.step.planning import describe_memory, memory_by_part
from trainers.step.programs import Programs
from trainers.tracking.trackers import Expendable
from trainers.tracking.wandb_tracker import WandbTracker
from trainers.training.outputs import Outputs
from trainers.training.starting_point import StartingPoint


def print_summary(
    config: RunConfig,
    inputs: Inputs,
    start: StartingPoint,
    programs: Programs,
    backend: str,
    outputs: Outputs,
    sampling: str | None,
) -> None:
    layout, plan, places = programs.layout, programs.plan, outputs.places
    shape = layout.architecture
    trainable = layout.selection.count(shape.parameter_shapes())
    length = f"{start.total_steps:,} updates" if start.total_steps else "until the data ends"
    row = f"{plan.row_tokens:,} tokens a device at a time" + (f" in {plan.lanes} lanes" if plan.lanes > 1 else "")
    started = [each.tracker for each in outputs.trackers if isinstance(each, Expendable)]
    lines = {
        "Run": f"{config.name}: {length}" + (f", resuming after {start.progress.step:,}" if start.resumed else ""),
        "Devices": f"{layout.mesh.size} x {layout.mesh.devices.flat[0].device_kind}"
        + (f" on {hosts.count()} hosts" if hosts.count() > 1 else ""),
        "Mesh": ", ".join(
            f"{axis}={size}" for axis, size in layout.mesh.shape.items() if size > 1 or axis in ("data", "fsdp")
        ),
        "Model": f"{inputs.origin.label if inputs.origin else 'from scratch'}, computed in {layout.compute_dtype.name}",
        "Parameters": f"{trainable:,} trainable of {shape.parameter_count:,}"
        + (", with LoRA" if shape.adapters else "")
        + (f" on a base in {shape.quantization}" if shape.quantization else "")
        + (f", dropout {shape.adapter_dropout:g}" if shape.adapter_dropout else ""),
        "Data": inputs.describe_data(),
        "Not read": inputs.account.report() if hosts.is_leader() else None,
        "Step": f"{row}, {describe_backend(backend, shape)}, recompute={plan.recompute}",
        "Memory": f"{describe_memory(memory_by_part(programs))} a device",
        "Sampling": sampling,
        "Results": places.folder,
        "Copy": places.mirror,
        "wandb": next((each.description for each in started if isinstance(each, WandbTracker)), None),
        "Hub": places.repo and f"uploading to {places.repo.repo_id} ({'private' if places.repo.private else 'PUBLIC'})",
    }
    log.info("\n".join(f"{name:<11}{text}" for name, text in lines.items() if text))
