"""Names that a cloud takes for a slice or a JobSet."""

import hashlib
import re


def is_dns_label(name: str, longest: int = 63) -> bool:
    return len(name) <= longest and bool(re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name))


def name_for_run(run_name: str, longest: int = 63) -> str:
    """The run's name if a cloud resource can have it, and otherwise a name that no other run's leads to."""
    if is_dns_label(run_name, longest):
        return run_name
    words = re.findall(r"[a-z0-9]+", run_name.lower()[: min(40, longest - 11)])
    return "-".join(["run", *words, hashlib.sha256(run_name.encode()).hexdigest()[:6]])
