"""A forecast as text."""

from typing import Any

from trainers.step.planning import describe_memory, gigabytes


def describe_forecast(forecast: dict[str, Any]) -> str:
    mesh = ", ".join(f"{axis}={size}" for axis, size in forecast["mesh"].items() if size > 1) or "one device"
    verdict = "It fits" if forecast["fits"] else "It does not fit"
    lines = [
        ("Hardware", f"{forecast['hardware']}: {forecast['chips']} chips, {mesh} ({forecast['method']})"),
        ("Computing", f"in {forecast['precision']}, with {forecast['kernel_summary']}"),
        ("Memory", f"{describe_memory(forecast['bytes_per_chip'])} a chip"),
        ("Verdict", forecast.get("reason") or f"{verdict} in {gigabytes(forecast['available_bytes_per_chip'])}"),
        *(_update_lines(forecast) if "micro_batch" in forecast else []),
    ]
    return "\n".join([*(f"{name:<13}{text}" for name, text in lines), "", *_parameter_table(forecast["parameters"])])


def _update_lines(forecast: dict[str, Any]) -> list[tuple[str, str]]:
    plan, work, waste = (forecast[key] for key in ("micro_batch", "work_per_token", "attention_computed_over_needed"))
    lanes = f" in {plan['lanes']} lanes" if plan["lanes"] > 1 else ""
    step = f"{plan['row_tokens']:,} tokens a row{lanes}, recompute={plan['recompute']}"
    update = (
        f"{forecast['tokens_per_update']:,} tokens in {forecast['micro_batches_per_update']:,} micro-batches, "
        f"if an example has {forecast['example_tokens']:,} (--example-tokens)"
    )
    traffic = [
        f"{row['count']:,} x {row['kind']} in {row['program']}: {gigabytes(row['bytes'])} to each chip an update"
        + (f", {row['hidden_bytes'] / row['bytes']:.0%} beside a product" if row.get("hidden_bytes") else "")
        for row in forecast["collectives"] or []
    ]
    return [
        ("Micro-batch", step),
        *(_work_lines(work) if work else []),
        *([("Attention", f"{waste:.2f} times the needed pairs of tokens are computed")] if waste else []),
        ("Update", update),
        *([("Images", _describe_images(forecast["images"]))] if "images" in forecast else []),
        *([("Sampling", _describe_sampling(forecast["sampling"]))] if "sampling" in forecast else []),
        *(("" if number else "Collectives", text) for number, text in enumerate(traffic)),
        *_time_lines(forecast),
    ]


def _time_lines(forecast: dict[str, Any]) -> list[tuple[str, str]]:
    def causes(key: str) -> str:
        return ", ".join(f"{name} {time:.3g} s" for name, time in forecast[key].items() if time)

    least, likely = forecast["estimated_step_time_lower_bound_s"], forecast["estimated_step_time_s"]
    bound = f"at least {least:.3g} s (an estimate from peak rates: {causes('estimated_seconds')})"
    if likely is None:
        return [("Step time", bound + ", without sampling" * ("sampling" in forecast))]
    estimate = f"about {likely:.3g} s (an estimate, not a measurement: {causes('estimated_step_time_parts_s')})"
    return [("Step time", estimate), ("", bound)]


def _describe_images(images: dict[str, Any]) -> str:
    return (
        f"a vision tower of {images['parameters']:,} parameters takes {images['flops_per_image'] / 1e12:.3g} TFLOP for "
        f"an image of {images['tokens']:,} tokens (--image-tokens)"
    )


def _describe_sampling(sampling: dict[str, Any]) -> str:
    if not (work := sampling["work_per_step"]):
        return sampling["summary"]
    return (
        f"{sampling['summary']}; about {sampling['steps']:,} steps an update, each of {work['kernels']:,} kernels that "
        f"read {gigabytes(work['needed_bytes'])} of weights and pages and move {gigabytes(work['moved_bytes'])} more"
    )


def _work_lines(work: dict[str, Any]) -> list[tuple[str, str]]:
    moved = f"{work['moved_bytes'] / 1e6:.2f} MB moved by other kernels"
    launches = (
        f"{work['kernels']:,} kernels, {work['host_turns']:,} host turns and {work['attention_forward_calls']} forward "
        "calls of fused attention a micro-batch"
    )
    guesses = [("", f"A loop of unknown length is counted once: {scope}") for scope in work["unsized_loops"]]
    return [
        ("Work", f"{work['product_flops'] / 1e9:.2f} GFLOP of products and {moved} a token"),
        ("", launches),
        *guesses,
    ]


def _parameter_table(parameters: dict[str, dict[str, Any]]) -> list[str]:
    rows = [("Parameter", "Shape", "Shard", "MB a chip", "Rule")]
    for path, each in parameters.items():
        whole, shard = (" x ".join(map(str, each[key])) for key in ("shape", "shard_shape"))
        name = path if each["trained"] else f"{path} (frozen)"
        rows.append((name, whole, shard, f"{each['shard_bytes'] / 1e6:,.1f}", each["rule"]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
