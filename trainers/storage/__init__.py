"""Folders on a disk or in a bucket, and the lease that keeps a run folder to one process."""
