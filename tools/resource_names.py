"""Valid names for cloud resources, such as a TPU slice or a JobSet."""

import hashlib
import re


def is_dns_label(name: str, longest: int = 63) -> bool:
    return len(name) <= longest and bool(re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name))


def name_for_run(run_name: str, longest: int = 63) -> str:
    """Return the run's name if a cloud resource may have it, and otherwise a valid one made unique by a hash."""
    if is_dns_label(run_name, longest):
        return run_name
    words = re.findall(r"[a-z0-9]+", run_name.lower()[: min(40, longest - 11)])
    return "-".join(["run", *words, hashlib.sha256(run_name.encode()).hexdigest()[:6]])
