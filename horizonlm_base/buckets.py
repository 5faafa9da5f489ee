"""The kinds of bucket that data and results can be in."""

import os

BUCKET_EXTRAS = {"gs": "gcs", "s3": "s3"}
"""For each URL scheme, the extra that installs its client."""

# By default gcsfs has an experimental class, which also needs Google's gRPC API. Only zonal buckets depend on that.
os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")


def missing_client(scheme: str) -> str:
    """The end of a sentence about a URL. The command works in a checkout and in an install from a wheel."""
    extra = BUCKET_EXTRAS[scheme]
    return f"needs the extra `{extra}`: pip install {extra}fs"
