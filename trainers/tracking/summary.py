"""What a run says about itself before its first update."""

from configs.errors import log
from configs.schema import RunConfig
from trainers.inputs import Inputs
from trainers.outputs import Outputs
from trainers.starting_point import StartingPoint
from trainers.step.planning import describe_memory, memory_by_part
from trainers.step.programs import Programs


def print_summary(
    config: RunConfig, inputs: Inputs, start: StartingPoint, programs: Programs, backend: str, outputs: Outputs
) -> None:
    layout, plan, places = programs.layout, programs.plan, outputs.places
    shape, rows = layout.architecture, inputs.training.order.source.num_rows
    trainable = layout.selection.count(shape.parameter_shapes())
    length = f"{start.total_steps:,} updates" if start.total_steps else "until the data ends"
    lines = {
        "Run": f"{config.name}: {length}" + (f", resuming after {start.progress.step:,}" if start.resumed else ""),
        "Devices": f"{layout.mesh.size} x {layout.mesh.devices.flat[0].device_kind}",
        "Mesh": ", ".join(f"{axis}={size}" for axis, size in layout.mesh.shape.items()),
        "Model": f"{inputs.origin.label if inputs.origin else 'from scratch'}, computed in {layout.compute_dtype.name}",
        "Parameters": f"{trainable:,} trainable of {shape.parameter_count:,}",
        "Data": f"{config.data.dataset.path} ({f'{rows:,} rows' if rows else 'streamed'}); an update takes "
        f"{config.trainer.global_batch_size} x {config.data.collator.cluster_length} episodes",
        "Step": f"{plan.row_tokens:,} tokens a device at a time, {backend} attention, recompute={plan.recompute}",
        "Memory": f"{describe_memory(memory_by_part(programs))} a device",
        "Results": places.folder,
        "Copy": places.mirror,
        "wandb": outputs.wandb and outputs.wandb.description,
        "Hub": places.repo and f"uploading to {places.repo.repo_id} ({'private' if places.repo.private else 'PUBLIC'})",
    }
    log.info("\n".join(f"{name:<11}{text}" for name, text in lines.items() if text))
