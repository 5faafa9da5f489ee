"""The variables that the run gets on the workers. A token is sent only to a run that has a use for it."""

import netrc
import os
from collections.abc import Sequence
from urllib.parse import urlsplit

import huggingface_hub

from horizonlm_base.errors import UserError, log, redact

_HUB = ("HF_ID", "HF_ENDPOINT")
_WANDB = ("WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE")
_S3 = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("AWS_DEFAULT_REGION", "AWS_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
)
_LOGINS = ("HF_TOKEN", "WANDB_API_KEY")


def collect_environment(asked: Sequence[str], hub: bool, wandb: bool, s3: bool) -> dict[str, str]:
    for name in asked:
        if "=" in name:
            name = name.partition("=")[0]
            raise UserError(f"--env takes a name, to keep values off command lines. Export it, and give --env {name}.")
        if name not in os.environ:
            raise UserError(f"--env {name}: no such variable is set here. Export it first.")
    names = (*asked, *_HUB * hub, *_WANDB * wandb, *_S3 * s3)
    environment = {name: os.environ[name] for name in names if name in os.environ}
    if hub and (token := huggingface_hub.get_token()):
        environment["HF_TOKEN"] = token
    if wandb and (key := os.environ.get("WANDB_API_KEY") or _stored_wandb_key()):
        environment["WANDB_API_KEY"] = key
    elif wandb:
        log.warning("There is no wandb login to send, so the metrics go only to the run folder. Run `wandb login`.")
    if s3 and "AWS_ACCESS_KEY_ID" not in environment:
        log.warning("AWS_ACCESS_KEY_ID is not set, so the workers need credentials of their own for s3://.")
    return environment


def secrets_in(environment: dict[str, str]) -> list[str]:
    return [value for name, value in environment.items() if name in _LOGINS or redact(value) != value]


def _stored_wandb_key() -> str | None:
    """What `wandb login` wrote."""
    try:
        logins = netrc.netrc(os.environ.get("NETRC"))
    except FileNotFoundError:
        return None
    except (OSError, netrc.NetrcParseError) as error:
        # The parser's message may quote a password.
        raise UserError("Cannot read the wandb login in .netrc. Mend that file, or set WANDB_API_KEY.") from error
    login = logins.hosts.get(urlsplit(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc)
    return login[2] if login else None
