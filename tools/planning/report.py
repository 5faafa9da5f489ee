"""A forecast, for people."""

from typing import Any

from trainers.step.planning import describe_memory, gigabytes


def describe(forecast: dict[str, Any]) -> str:
    mesh = ", ".join(f"{axis}={size}" for axis, size in forecast["mesh"].items() if size > 1) or "one device"
    verdict = "It fits" if forecast["fits"] else "It does not fit"
    lines = [
        ("Hardware", f"{forecast['hardware']}: {forecast['chips']} chips, {mesh} ({forecast['method']})"),
        ("Memory", f"{describe_memory(forecast['bytes_per_chip'])} a chip"),
        ("Verdict", forecast.get("reason") or f"{verdict} in {gigabytes(forecast['available_bytes_per_chip'])}"),
        *(_update_lines(forecast) if "micro_batch" in forecast else []),
    ]
    return "\n".join([*(f"{name:<13}{text}" for name, text in lines), "", *_parameter_table(forecast["parameters"])])


def _update_lines(forecast: dict[str, Any]) -> list[tuple[str, str]]:
    plan, seconds = forecast["micro_batch"], forecast["estimated_seconds"]
    lanes = f" in {plan['lanes']} lanes" if plan["lanes"] > 1 else ""
    step = f"{plan['row_tokens']:,} tokens a row{lanes}, {forecast['attention_summary']}, recompute={plan['recompute']}"
    update = (
        f"{forecast['tokens_per_update']:,} tokens in {forecast['micro_batches_per_update']:,} micro-batches, "
        f"if an example has {forecast['example_tokens']:,} (--example-tokens)"
    )
    traffic = [
        f"{row['count']:,} x {row['kind']} in {row['program']}: {gigabytes(row['bytes'])} to each chip an update"
        + (f", {row['hidden_bytes'] / row['bytes']:.0%} beside a product" if row.get("hidden_bytes") else "")
        for row in forecast["collectives"] or []
    ]
    causes = ", ".join(f"{name} {time:.3g} s" for name, time in seconds.items() if time)
    return [
        ("Micro-batch", step),
        *([("Work", _describe_work(forecast["work_per_token"]))] if forecast["work_per_token"] else []),
        ("Update", update),
        *([("Sampling", _describe_sampling(forecast["sampling"]))] if "sampling" in forecast else []),
        *(("" if number else "Collectives", text) for number, text in enumerate(traffic)),
        (
            "Step time",
            f"at least {forecast['estimated_step_time_lower_bound_s']:.3g} s (an estimate from peak rates: {causes})",
        ),
    ]


def _describe_sampling(sampling: dict[str, Any]) -> str:
    if not (work := sampling["work_per_step"]):
        return sampling["summary"]
    return (
        f"{sampling['summary']}; for a token of each, the products read up to {gigabytes(work['needed_bytes'])}, and "
        f"other kernels move {gigabytes(work['moved_bytes'])}"
    )


def _describe_work(work: dict[str, float]) -> str:
    return (
        f"{work['product_flops'] / 1e9:.2f} GFLOP of products and {work['moved_bytes'] / 1e6:.2f} MB moved by other "
        f"kernels a token; {work['attention_forward_calls']} forward calls of cuDNN's attention a micro-batch"
    )


def _parameter_table(parameters: dict[str, dict[str, Any]]) -> list[str]:
    rows = [("Parameter", "Shape", "Shard", "MB a chip", "Rule")]
    for path, each in parameters.items():
        whole, shard = (" x ".join(map(str, each[key])) for key in ("shape", "shard_shape"))
        name = path if each["trained"] else f"{path} (frozen)"
        rows.append((name, whole, shard, f"{each['shard_bytes'] / 1e6:,.1f}", each["rule"]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
