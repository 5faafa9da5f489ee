"""A notebook or a prompt, whose process holds the user's work and must be neither restarted nor ended."""

import sys


def is_interactive() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell is not None or hasattr(sys, "ps1") or bool(sys.flags.interactive)
