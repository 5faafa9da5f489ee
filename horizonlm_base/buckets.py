"""The kinds of bucket that data and results can be in."""

BUCKET_EXTRAS = {"gs": "gcs", "s3": "s3"}
"""For each URL scheme, the extra that installs its client."""
