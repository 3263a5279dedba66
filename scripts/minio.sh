#!/usr/bin/env bash
# Fetches MinIO, the tests' S3 server, from conda-forge into .minio/, unless it is on the path.
set -euo pipefail
prefix=$(cd "$(dirname "$0")/.." && pwd)/.minio

PATH=$prefix/bin:$PATH type -p minio >/dev/null && exit
if ! conda=$(type -p micromamba || type -p mamba || type -p conda); then
    echo "error: The tests need MinIO, so put minio on the path, or install micromamba and make" \
        "will fetch it." >&2
    exit 1
fi
"$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge minio-server
