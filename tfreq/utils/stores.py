"""The fsspec clients of S3 and Cloud Storage, and the differences between the two."""

import os
import traceback
from typing import Any

import fsspec

from tfreq.errors import TfreqError

# For each URL scheme, the package extra that installs its client.
EXTRAS_BY_SCHEME = {"s3": "s3", "gs": "gcs"}
# A transfer holds a few chunks in memory. S3 allows 10,000 chunks for one file, or 160 GB.
CHUNK_BYTES = 2**24
MAX_PARALLEL_CHUNKS = 4
# The backoff between these attempts adds up to about 30 seconds, like that of gcsfs.
S3_MAX_ATTEMPTS = 7
_CLIENT_MODULES = ("gcsfs", "s3fs")


def get_client(url: str) -> fsspec.AbstractFileSystem:
    """Returns the fsspec file system for `url`, with retries and without a listing cache.

    Raises:
        TfreqError: If the scheme is unsupported, the bucket is missing, or the client is not
            installed.
    """
    scheme, _, object_key = url.partition("://")
    if scheme not in EXTRAS_BY_SCHEME:
        raise TfreqError(f"Cannot use {url}: a path must be local, or begin with s3:// or gs://.")
    if not object_key.partition("/")[0]:
        raise TfreqError(f"{url} names no bucket. Write it as {scheme}://bucket/directory.")
    options = _build_s3_options() if scheme == "s3" else {}
    try:
        # Other processes write too, so a cached listing could be stale.
        return fsspec.filesystem(scheme, use_listings_cache=False, **options)
    except ImportError:
        extra = EXTRAS_BY_SCHEME[scheme]
        raise TfreqError(
            f"{url} needs the {extra} extra: pip install '.[{extra}]' in tfreq's directory."
        ) from None


def _build_s3_options() -> dict[str, Any]:
    """Returns the retry and transfer options for s3fs.

    `$AWS_MAX_ATTEMPTS`, or `config_kwargs` in the user's fsspec config, overrides the retry
    options. The block size and the concurrency are fixed.
    """
    attempt_count = int(os.environ.get("AWS_MAX_ATTEMPTS") or S3_MAX_ATTEMPTS)
    # The standard mode has a retry quota, which parallel requests exhaust within seconds.
    retry_config = {"retries": {"mode": "legacy", "total_max_attempts": attempt_count}}
    user_config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    return {
        "config_kwargs": retry_config | user_config,
        "default_block_size": CHUNK_BYTES,
        "max_concurrency": MAX_PARALLEL_CHUNKS,
    }


def is_client_error(error: Exception) -> bool:
    """Returns whether the traceback of `error` has a frame in `s3fs` or `gcsfs`.

    These object store clients propagate the errors of many libraries, which have no common base
    class.
    """
    return any(
        frame.f_globals.get("__name__", "").startswith(_CLIENT_MODULES)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def get_object_version(metadata: dict[str, Any]) -> str:
    """Returns the S3 ETag or Cloud Storage generation in an object's fsspec `metadata`, or ""."""
    return metadata.get("ETag") or metadata.get("generation", "")


def build_write_precondition(url: str, expected_version: str | None) -> dict[str, Any]:
    """Returns the options that make a write fail unless the object has `expected_version`.

    With None, the write fails if the object exists.
    """
    if expected_version is None:
        return {"mode": "create"}
    option_name = "IfMatch" if url.startswith("s3:") else "if_generation_match"
    return {option_name: expected_version}
