"""Fixtures for the tests of the data package."""

import duckdb
import pytest

from tfreq.data import times


@pytest.fixture(scope="package")
def shared_database():
    """An in-memory DuckDB database that lasts for the tests of this package."""
    # It is cached for the process, so it must not be a connection to this database.
    times._get_database()
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        yield database


@pytest.fixture
def reuse_database(shared_database, monkeypatch):
    """Opens connections to one database, because a new one costs a third of reading a small log."""
    monkeypatch.setattr(duckdb, "connect", lambda **_: shared_database.cursor())
