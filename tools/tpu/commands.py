"""The command line of `horizonlm tpu`. Each subcommand is a function, whose docstring is its `--help`."""

import functools
import shlex
import signal
import tempfile
from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from horizonlm_base.errors import UserError, first_few, log, run_command
from tools.arguments import positive, positive_number
from tools.resource_names import name_for_run
from tools.tpu import gcloud
from tools.tpu.remote import Action, Workers, longest_log
from tools.tpu.slices import Slice, SliceStatus, choose_hardware
from tools.tpu.worker import STOP_SECONDS
from trainers.runner.stopping import handling_signals

_MAX_FAILURES = 3


def main(arguments: Sequence[str] | None = None, prog: str = "horizonlm tpu") -> int:
    parser = ArgumentParser(
        prog,
        description="Train on a Cloud TPU slice, through gcloud. `launch` creates the slice and starts the run, "
        "`status` and `logs` show how it is doing, `stop` saves and ends it, and `delete` frees the slice.",
        epilog="docs/clusters.md is the manual.",
    )
    parser.add_argument("command", choices=_COMMANDS, help="each command has its own --help")
    parser.add_argument("rest", nargs=REMAINDER, help=SUPPRESS)
    chosen = parser.parse_args(arguments)

    # Subparsers would not let key=value arguments stand among the options.
    command, add_options = _COMMANDS[chosen.command]
    parser = ArgumentParser(f"{prog} {chosen.command}", description=command.__doc__, allow_abbrev=False)
    if command is not launch:
        parser.add_argument("slice", metavar="SLICE", help="the name of the queued resource")
    parser.add_argument("--zone", required=True, help="the slice's zone, such as us-east5-b")
    parser.add_argument("--project", help="default: the project that gcloud is set to")
    parser.add_argument("--internal-ip", action="store_true", help="reach the workers from inside their network")
    parser.add_argument("--dry-run", action="store_true", help="print the gcloud commands and run none")
    add_options(parser)
    options = parser.parse_intermixed_args(chosen.rest)
    return run_command(functools.partial(command, options))


def _launch_options(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="the config, as for horizonlm train")
    add = parser.add_argument_group("the slice").add_argument
    add("--tpu", required=True, metavar="TYPE", help="such as v4-32, v5e-16, v5p-16 or v6e-8")
    add("--slice", metavar="NAME", help="the queued resource to create or reuse (default: from the run's name)")
    add("--spot", action="store_true", help="cheaper capacity that can be preempted (default: on-demand)")
    add("--reserved", action="store_true", help="capacity from the project's reservation")
    add("--runtime", metavar="VERSION", help="the VM image (default: Google's for JAX on this TPU)")
    add("--maintenance-notice", action="store_true", help="be told of maintenance, and save first (gcloud alpha)")
    add(
        "--create-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="for `gcloud compute tpus queued-resources create`, as in --create-flag=--network=mine; repeatable",
    )
    add = parser.add_argument_group("what the workers get").add_argument
    add("--bucket", metavar="URL", help="gs://… or s3://…; sets trainer.run_dir to URL/<name>")
    add("--mount", metavar="DIR", help="a shared file system on the workers; paths under it are not shipped")
    add("--env", action="append", default=[], metavar="NAME", help="also pass this variable's value; repeatable")
    add("--max-upload-gb", type=positive_number, default=2.0, metavar="GB", help="the most to send (default: 2)")
    add = parser.add_argument_group("supervision").add_argument
    add(
        "--supervise",
        action="store_true",
        help="keep watching, resume after preemptions, and free the slice at the end",
    )
    add("--max-failures", type=positive, metavar="N", help="give up at the job's N-th own failure (default: 3)")
    add("--keep", action="store_true", help="do not free the slice at the end")
    add("--poll", type=positive_number, default=30.0, metavar="SECONDS", help="time between polls (default: 30)")


def _logs_options(parser: ArgumentParser) -> None:
    parser.add_argument("--worker", type=int, metavar="N", help="whose log to print (default: the longest)")
    parser.add_argument(
        "--lines", type=positive, default=100, metavar="N", help="print the last N lines (default: 100)"
    )
    parser.add_argument("--follow", action="store_true", help="go on printing until the run ends")


def _stop_options(parser: ArgumentParser) -> None:
    parser.add_argument("--kill", action="store_true", help="end the run at once, without saving")


def _delete_options(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="delete it whatever it runs or holds, whoever created it")


def launch(options: Namespace) -> None:
    """Check the config, create or reuse the slice, ship the working tree, install, and start the run on all workers."""
    from tools.tpu.bundle import bundle_size, write_bundle
    from tools.tpu.job import check_capacity, check_hub_access, prepare_job
    from tools.tpu.launcher import Launcher, Policy

    if not options.supervise and (options.keep or options.max_failures):
        raise UserError("--keep and --max-failures have no effect without --supervise. Add it, or leave them out.")
    hardware = choose_hardware(
        options.tpu, options.spot, options.reserved, options.runtime, options.create_flag, options.maintenance_notice
    )
    job = prepare_job(options.overrides, hardware, options.bucket, options.mount, options.env)
    target = _slice(options, options.slice or name_for_run(job.name))
    shipped_bytes = bundle_size(job.files, options.max_upload_gb)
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
        workers, (describe, describe_node) = Workers(target, target.name), target.describe_commands()
        print(*(f"# {line}" for line in "\n".join(summary).splitlines()), sep="\n")
        _print([describe])
        _print([target.create_command(hardware, job.run_id)], "If there is no such slice:")
        _print([describe_node, workers.action_command("status"), *workers.start_commands()], "Once it is active:")
        if options.supervise:
            _print([workers.action_command("abort")], "If the run breaks on some workers only:")
            _print([workers.log_command(0, None), target.delete_command()], "At the end; the last also if preempted:")
        return
    log.info("\n".join(summary))
    policy = Policy(options.supervise, options.max_failures or _MAX_FAILURES, options.keep, options.poll)
    # Treat these signals as Ctrl-C, so that staged files and tokens are removed, and the user hears what still runs.
    as_ctrl_c = handling_signals([signal.SIGTERM, signal.SIGHUP], signal.default_int_handler)
    with as_ctrl_c, tempfile.TemporaryDirectory(prefix="horizonlm-") as staging:
        bundle_id = write_bundle(job.files, job.generated_files(), Path(staging))
        Launcher(target, hardware, job, policy, Path(staging), bundle_id).run()


def status(options: Namespace) -> None:
    """Show the state of the slice, and of the run on each worker."""
    target = _slice(options, options.slice)
    if options.dry_run:
        return _print([*target.describe_commands(), Workers(target, target.name).action_command("status")])
    current = _find(target)
    log.info(
        f"{target.name}: {current.accelerator}, {current.tier}, {current.state}"
        + f" ({current.health_problem})" * bool(current.health_problem)
    )
    if current.error:
        log.info(gcloud.explain(current.error, otherwise="The request for the slice failed."))
    if current.phase != "ready":
        return
    reports = _workers(target, current).run("status")
    for name in sorted({report.name for report in reports} - {""}):
        log.info(f"run: {name}")
    for report in reports:
        log.info("\n".join([str(report), *(f"  holds the only copy of {folder}" for folder in report.results)]))
    if (leader := longest_log(reports)).tail:
        log.info(f"The log of worker {leader.number} ends:\n{leader.last_lines(5)}")


def logs(options: Namespace) -> None:
    """Print the end of a worker's log, or follow it until the run ends."""
    target = _slice(options, options.slice)
    if options.dry_run:
        workers = Workers(target, target.name)
        read = workers.log_command(options.worker or 0, options.lines, options.follow)
        return _print([*target.describe_commands(), workers.action_command("status"), read])
    workers = _workers(target, _find(target))
    if options.worker is not None and not 0 <= options.worker < len(workers.addresses):
        raise UserError(f"There is no worker {options.worker}. Give one from 0 to {len(workers.addresses) - 1}.")
    reports = workers.run("status")
    chosen = longest_log(reports) if options.worker is None else reports[options.worker]
    if not chosen.log_bytes:
        raise UserError(f"Worker {chosen.number} has no log: you have launched nothing on {target.name}.")
    read = workers.log_command(chosen.number, options.lines, options.follow)
    print(gcloud.run(read, timeout=None, capture=not options.follow), end="")


def stop(options: Namespace) -> None:
    """Make the run save and exit. The slice is kept and billed, and a supervisor exits without freeing it."""
    target = _slice(options, options.slice)
    action: Action = "kill" if options.kill else "stop"
    if options.dry_run:
        return _print([*target.describe_commands(), Workers(target, target.name).action_command(action)])
    reports = _workers(target, _find(target)).run(action)
    log.info("\n".join(map(str, reports)))
    if any(report.state == "running" for report in reports):
        raise UserError(f"The run is still going after {STOP_SECONDS} s. Wait, or run: {target.hint('stop --kill')}")
    log.info(f"The slice {target.name} is billed until it is deleted: {target.hint('delete')}")


def delete(options: Namespace) -> None:
    """Delete the slice, if launch created it, nothing runs on it, and it does not hold the only copy of a run."""
    target = _slice(options, options.slice)
    if options.dry_run:
        checks = [] if options.force else [Workers(target, target.name).action_command("status")]
        return _print([*target.describe_commands(), *checks, target.delete_command()])
    current = _find(target)
    if not options.force and (objection := _objection_to_deleting(target, current)):
        raise UserError(f"{objection}\nTo delete it all the same, add --force.")
    target.delete()
    log.info(f"Deleted the slice {target.name}.")


def _objection_to_deleting(target: Slice, current: SliceStatus) -> str | None:
    if current.created_for is None:
        return f"launch did not create {target.name}, so it cannot tell what is on it."
    if current.phase == "unusable":
        return f"{target.name} is {current.state}, so its disks cannot be checked for results."
    if current.phase != "ready":
        return None
    workers = _workers(target, current)
    try:
        reports = workers.run("status")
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
    return Slice(name, options.zone, options.project, options.internal_ip)


def _find(target: Slice) -> SliceStatus:
    if (current := target.describe()) is None:
        listing = shlex.join(target.command("queued-resources", "list"))
        raise UserError(f"There is no slice {target.name} in {target.zone}. Check --zone and the name with: {listing}")
    return current


def _workers(target: Slice, current: SliceStatus) -> Workers:
    if current.phase != "ready":
        raise UserError(
            f"The slice {target.name} is {current.state}, so it has no workers to reach. Wait until it is READY, or "
            f"give it up: {target.hint('delete')}"
        )
    return Workers(target, current.node, current.addresses)


def _print(commands: list[list[str]], comment: str = "") -> None:
    print(*[f"# {comment}"] * bool(comment), *map(shlex.join, commands), sep="\n")


_COMMANDS: dict[str, tuple[Callable[[Namespace], None], Callable[[ArgumentParser], None]]] = {
    "launch": (launch, _launch_options),
    "status": (status, lambda _: None),
    "logs": (logs, _logs_options),
    "stop": (stop, _stop_options),
    "delete": (delete, _delete_options),
}
