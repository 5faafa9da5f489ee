"""The five commands. Each one's docstring is its `--help`."""

import shlex
import signal
import tempfile
from argparse import Namespace
from pathlib import Path

from horizonlm_base.errors import UserError, first_few, log
from tools.resource_names import name_for_run
from tools.tpu import gcloud
from tools.tpu.hardware import choose_hardware
from tools.tpu.slices import Sighting, Slice
from tools.tpu.worker import STOP_SECONDS
from tools.tpu.workers import Action, Workers, most_talkative
from trainers.training.stopping import handling_signals

_MAX_FAILURES = 3


def launch(options: Namespace) -> None:
    """Check the config, create or reuse the slice, ship the working tree, install, and start the run on all workers."""
    from tools.tpu.bundle import measure, write_bundle
    from tools.tpu.capacity import check_capacity
    from tools.tpu.job import check_hub_access, prepare_job
    from tools.tpu.launcher import Launcher, Policy

    if not options.supervise and (options.keep or options.max_failures):
        raise UserError("--keep and --max-failures have no effect without --supervise. Add it, or leave them out.")
    hardware = choose_hardware(
        options.tpu, options.spot, options.reserved, options.runtime, options.create_flag, options.maintenance_notice
    )
    job = prepare_job(options.overrides, hardware, options.bucket, options.mount, options.env)
    target = _slice(options, options.slice or name_for_run(job.name))
    shipped_bytes = measure(job, options.max_upload_gb)
    summary = [
        f"Run folder: {job.run_dir}" + ("" if job.outlives_slice else ", on the worker's disk only"),
        f"To ship: {len(job.files):,} files, {shipped_bytes / 1e6:,.1f} MB",
        *[f"Not shipped, as git does not track them: {first_few(job.left_out, separator=', ')}"] * bool(job.left_out),
        f"Variables to send: {', '.join(job.environment) or 'none'}",
    ]
    if not options.dry_run:
        check_hub_access(job)
    check_capacity(job, hardware, shipped_bytes)
    if options.dry_run:
        workers, (look, look_at_node) = Workers(target, target.name), target.look_commands()
        print(*(f"# {line}" for line in "\n".join(summary).splitlines()), sep="\n")
        _print([look])
        _print([target.create_command(hardware, job.run_id)], "If there is no such slice:")
        _print([look_at_node, workers.action_command("status"), *workers.start_commands()], "Once it is active:")
        if options.supervise:
            _print([workers.action_command("abort")], "If the run breaks on some workers only:")
            _print([workers.log_command(0, None), target.delete_command()], "At the end; the last also if preempted:")
        return
    log.info("\n".join(summary))
    policy = Policy(options.supervise, options.max_failures or _MAX_FAILURES, options.keep, options.poll)
    # So that the staged files, tokens among them, are removed, and the user is told what goes on.
    as_ctrl_c = handling_signals([signal.SIGTERM, signal.SIGHUP], signal.default_int_handler)
    with as_ctrl_c, tempfile.TemporaryDirectory(prefix="horizonlm-") as staging:
        Launcher(target, hardware, job, policy, Path(staging), write_bundle(job, Path(staging))).run()


def status(options: Namespace) -> None:
    """Show the state of the slice, and of the run on each worker."""
    target = _slice(options, options.slice)
    if options.dry_run:
        return _print([*target.look_commands(), Workers(target, target.name).action_command("status")])
    seen = _find(target)
    log.info(
        f"{target.name}: {seen.accelerator}, {seen.tier}, {seen.state}" + f" ({seen.illness})" * bool(seen.illness)
    )
    if seen.error:
        log.info(gcloud.explain(seen.error, otherwise="The request for the slice failed."))
    if seen.phase != "ready":
        return
    reports = _workers(target, seen).do("status")
    for name in sorted({report.name for report in reports} - {""}):
        log.info(f"run: {name}")
    for report in reports:
        log.info("\n".join([str(report), *(f"  holds the only copy of {folder}" for folder in report.results)]))
    if (talker := most_talkative(reports)).tail:
        log.info(f"The log of worker {talker.number} ends:\n{talker.last_lines(5)}")


def logs(options: Namespace) -> None:
    """Print a worker's log."""
    target = _slice(options, options.slice)
    if options.dry_run:
        workers = Workers(target, target.name)
        read = workers.log_command(options.worker or 0, options.lines, options.follow)
        return _print([*target.look_commands(), workers.action_command("status"), read])
    workers = _workers(target, _find(target))
    if options.worker is not None and not 0 <= options.worker < len(workers.addresses):
        raise UserError(f"There is no worker {options.worker}. Give one from 0 to {len(workers.addresses) - 1}.")
    reports = workers.do("status")
    chosen = most_talkative(reports) if options.worker is None else reports[options.worker]
    if not chosen.log_bytes:
        raise UserError(f"Worker {chosen.number} has no log: you have launched nothing on {target.name}.")
    read = workers.log_command(chosen.number, options.lines, options.follow)
    print(gcloud.run(read, timeout=None, capture=not options.follow), end="")


def stop(options: Namespace) -> None:
    """Have the run save and exit. The slice stays, and a supervisor ends without freeing it."""
    target = _slice(options, options.slice)
    action: Action = "kill" if options.kill else "stop"
    if options.dry_run:
        return _print([*target.look_commands(), Workers(target, target.name).action_command(action)])
    reports = _workers(target, _find(target)).do(action)
    log.info("\n".join(map(str, reports)))
    if any(report.state == "running" for report in reports):
        raise UserError(f"The run is still going after {STOP_SECONDS} s. Wait, or run: {target.hint('stop --kill')}")
    log.info(f"The slice {target.name} is billed until it is deleted: {target.hint('delete')}")


def delete(options: Namespace) -> None:
    """Delete the slice, if launch created it, nothing runs on it, and it holds no run's only folder."""
    target = _slice(options, options.slice)
    if options.dry_run:
        checks = [] if options.force else [Workers(target, target.name).action_command("status")]
        return _print([*target.look_commands(), *checks, target.delete_command()])
    seen = _find(target)
    if not options.force and (objection := _objection_to_deleting(target, seen)):
        raise UserError(f"{objection}\nTo delete it all the same, add --force.")
    target.delete()
    log.info(f"Deleted the slice {target.name}.")


def _objection_to_deleting(target: Slice, seen: Sighting) -> str | None:
    if seen.created_for is None:
        return f"launch did not create {target.name}, so it cannot tell what is on it."
    if seen.phase == "unusable":
        return f"{target.name} is {seen.state}, so its disks cannot be checked for results."
    if seen.phase != "ready":
        return None
    workers = _workers(target, seen)
    try:
        reports = workers.do("status")
    except gcloud.GcloudError as error:
        return f"The workers cannot be checked for results. {error}"
    for report in reports:
        if report.state == "running":
            return f"{report.name} is running on {target.name}. To have it save and exit: {target.hint('stop')}"
        for folder in report.results:
            fetch = workers.fetch_command(report.number, folder)
            return f"{target.name} holds the only copy of {folder}. To fetch it: {shlex.join(fetch)}"
    return None


def _slice(options: Namespace, name: str) -> Slice:
    return Slice(name, options.zone, options.project, options.internal_ip, options.prog)


def _find(target: Slice) -> Sighting:
    if (seen := target.look()) is None:
        listing = shlex.join(target.command("queued-resources", "list"))
        raise UserError(f"There is no slice {target.name} in {target.zone}. Check --zone and the name with: {listing}")
    return seen


def _workers(target: Slice, seen: Sighting) -> Workers:
    if seen.phase != "ready":
        raise UserError(
            f"The slice {target.name} is {seen.state}, so it has no workers to reach. Wait until it is READY, or "
            f"give it up: {target.hint('delete')}"
        )
    return Workers(target, seen.node, seen.addresses)


def _print(commands: list[list[str]], comment: str = "") -> None:
    print(*[f"# {comment}"] * bool(comment), *map(shlex.join, commands), sep="\n")
