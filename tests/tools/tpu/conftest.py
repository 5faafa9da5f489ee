import contextlib

import pytest

from tests.support.pods import Pod


@pytest.fixture
def pod(tmp_path, monkeypatch, request):
    """With the real gcloud in tests that are marked `peer`."""
    real_gcloud = request.node.get_closest_marker("peer") is not None
    with contextlib.closing(Pod(tmp_path, monkeypatch, real_gcloud)) as pod:
        yield pod
