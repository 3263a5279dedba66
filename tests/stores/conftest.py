"""Fixtures for the tests of object stores."""

import pytest


@pytest.fixture(params=["minio", "gcs"])
def remote_directory(request):
    """The URL of an unused directory in each kind of store."""
    return request.getfixturevalue(request.param).generate_directory_url()


@pytest.fixture
def killable_minio(minio, monkeypatch):
    """A MinIO that the test may kill. Its clients do not retry, so any outage is an error."""
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    yield minio
    minio.start()
