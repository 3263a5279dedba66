"""Encodes texts as vectors with a pretrained ONNX sentence encoder. It needs the extra `text`."""

import collections
import contextlib
import functools
import hashlib
import importlib.util
import itertools
import mmap
import os
import re
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfreq.data.readers import cache
from tfreq.errors import TfreqError

REQUIRED_LIBRARIES = "onnxruntime", "tokenizers", "huggingface_hub"
MAX_TOKENS = 128
BATCH_SIZE = 32
# The protobuf encoding of a `TensorProto.external_data` entry with the key "location", up to the
# length of its value. Both lengths are varints. This spares a dependency on `onnx`.
EXTERNAL_DATA_ENTRY = re.compile(
    rb"\x6a[\x80-\xff]?[\x00-\x7f]\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])"
)


class TextEncoder:
    """Encodes a text as the mean of its token vectors, normalized to length 1.

    Args:
        name: A directory, or a model on the Hugging Face Hub.

    Attributes:
        fingerprint: A digest of the tokenizer, the ONNX file and its external data files.
    """

    def __init__(self, name: str) -> None:
        """Finds or downloads the model's files. The model is loaded on first use."""
        if not all(map(importlib.util.find_spec, REQUIRED_LIBRARIES)):
            raise TfreqError(
                "Encoding a text feature needs the text extra: pip install '.[text]' in tfreq's "
                "directory."
            )
        self.name = name
        self._tokenizer_path = _fetch_model_file(name, "tokenizer.json")
        self._model_path = _fetch_model_file(name, "onnx/model.onnx", "model.onnx")
        external_paths = _find_external_data(name, self._model_path)
        digest = hashlib.sha256()
        for path in self._tokenizer_path, self._model_path, *external_paths:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        self.fingerprint = digest.hexdigest()[:24]

    def encode(self, texts: Sequence[str]) -> np.ndarray:
        """Returns the unit-length embeddings of `texts`, as `[len(texts), dimension]`.

        They are cached on disk, so the model runs only on new texts. A text is truncated to
        `MAX_TOKENS` tokens.
        """
        cache_path = cache.get_cache_directory() / "texts" / f"{self.fingerprint}.sqlite"
        vectors = _read_cached_vectors(cache_path, texts)
        uncached_texts = [text for text in dict.fromkeys(texts) if text not in vectors]
        if uncached_texts:
            computed = self._compute_embeddings(uncached_texts)
            _write_cached_vectors(cache_path, computed)
            vectors |= computed
        return np.stack([vectors[text] for text in texts])

    @functools.cached_property
    def _tokenizer_and_session(self) -> tuple[Any, Any]:
        """Loads the text encoder, and returns its tokenizer and its CPU ONNX Runtime session.

        The tokenizer truncates texts to `MAX_TOKENS` tokens, and does not pad them.
        """
        import onnxruntime
        import tokenizers

        tokenizer = tokenizers.Tokenizer.from_file(self._tokenizer_path)
        tokenizer.padding = None
        tokenizer.truncation = tokenizers.Truncation(max_length=MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        # By default it starts a thread for each core of the machine, ignoring the CPU affinity.
        options.intra_op_num_threads = os.process_cpu_count() or 1
        session = onnxruntime.InferenceSession(self._model_path, options, ["CPUExecutionProvider"])
        return tokenizer.compile(), session

    def _compute_embeddings(self, texts: list[str]) -> dict[str, np.ndarray]:
        """Runs the ONNX model on distinct `texts`, and maps each to its unit-length embedding.

        Raises:
            TfreqError: If the tokenizer or the model fails to load or run.
        """
        vectors: dict[str, np.ndarray] = {}
        try:
            tokenizer, session = self._tokenizer_and_session
            # Texts of one length need no padding.
            by_length = collections.defaultdict(list)
            for text in texts:
                ids = tokenizer.encode(text).ids
                by_length[len(ids)].append((text, ids))
            for group in by_length.values():
                for batch in itertools.batched(group, BATCH_SIZE, strict=False):
                    batch_texts, token_ids = zip(*batch, strict=True)
                    batch_vectors = _compute_pooled_vectors(session, np.array(token_ids, "int64"))
                    vectors |= zip(batch_texts, batch_vectors, strict=True)
        except Exception as error:  # The errors of the two libraries have no common base class.
            raise TfreqError(f"The text encoder {self.name} cannot be run: {error}") from None
        return vectors


def _compute_pooled_vectors(session: Any, ids: np.ndarray) -> np.ndarray:
    """Runs the ONNX `session` on token `ids` `[batch, length]`, and returns text embeddings.

    They are `[batch, dimension]` and have unit length. Per-token outputs are mean-pooled.
    """
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    model_inputs = {spec.name: inputs[spec.name] for spec in session.get_inputs()}
    output = session.run(None, model_inputs)[0]
    vectors = (output.mean(axis=1) if output.ndim == 3 else output).astype("float32")
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _fetch_model_file(model: str, *names: str) -> Path:
    """Returns the local path of a file of the text encoder `model`, downloading it if necessary.

    `names` are alternative file names, in order of preference. `model` is a directory or a Hugging
    Face Hub id. A cached file is preferred to a download.

    Raises:
        TfreqError: If none of the files is available.
    """
    import huggingface_hub

    cause = "the directory has no such file."
    if (directory := Path(model).expanduser()).is_dir():
        for name in names:
            if (directory / name).is_file():
                return directory / name
    else:
        for is_offline, name in itertools.product((True, False), names):
            try:
                return Path(
                    huggingface_hub.hf_hub_download(model, name, local_files_only=is_offline)
                )
            except Exception as error:  # from the hub's client or from its HTTP library
                cause = str(error).strip().partition("\n")[0]
    raise TfreqError(
        f"Cannot get {names[0]} of the text encoder {model!r}: {cause}\nA feature's 'encoder' must "
        "be a directory, or a model on the Hugging Face Hub, with tokenizer.json and "
        "onnx/model.onnx."
    )


def _find_external_data(model: str, onnx_path: Path) -> list[Path]:
    """Returns the paths of the external weight files that the ONNX file `onnx_path` refers to.

    Missing ones are downloaded if `model` is a Hugging Face Hub id, and not a directory.

    Raises:
        TfreqError: If a file is unavailable, or is outside the directory of `onnx_path`.
    """
    import huggingface_hub

    paths = []
    for location in _parse_external_locations(onnx_path):
        path = onnx_path.parent / location
        cause = "the directory has no such file."
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise TfreqError(
                f"The text encoder {model!r} refers to {location}, outside its model's directory."
            )
        if not path.is_file() and not Path(model).expanduser().is_dir():
            # The Hub's cache names this directory after the revision of the ONNX file.
            snapshot = onnx_path.parents[1 if onnx_path.parent.name == "onnx" else 0]
            filename = path.relative_to(snapshot).as_posix()
            try:
                huggingface_hub.hf_hub_download(model, filename, revision=snapshot.name)
            except Exception as error:  # from the hub's client or from its HTTP library
                cause = str(error).strip().partition("\n")[0]
        if not path.is_file():
            raise TfreqError(
                f"Cannot get {location}, which holds weights of the text encoder {model!r}: {cause}"
            )
        paths.append(path)
    return paths


def _parse_external_locations(onnx_path: Path) -> list[str]:
    """Returns the sorted relative paths of the external data files that an ONNX file names."""
    if not onnx_path.stat().st_size:
        return []
    locations = set()
    with onnx_path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        for match in EXTERNAL_DATA_ENTRY.finditer(content):
            length = sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(match[1]))
            locations.add(os.fsdecode(content[match.end() : match.end() + length]))
    return sorted(locations)


def _read_cached_vectors(cache_path: Path, texts: Sequence[str]) -> dict[str, np.ndarray]:
    """Maps each of `texts` that is in the SQLite cache `cache_path` to its embedding.

    A database error is ignored, so the remaining texts count as not cached.
    """
    vectors = {}
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(cache_path)) as database,
    ):
        for text in texts:
            for (vector,) in database.execute("select vector from texts where text = ?", [text]):
                vectors[text] = np.frombuffer(vector, "float32")
    return vectors


def _write_cached_vectors(cache_path: Path, vectors: dict[str, np.ndarray]) -> None:
    """Adds `vectors` to the SQLite file `cache_path`. A full or read-only disk is ignored.

    `vectors` maps a text to its embedding. Any other file or database error is ignored too.
    """
    with contextlib.suppress(OSError, sqlite3.Error):
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(cache_path)) as database, database:
            database.execute("create table if not exists texts (text primary key, vector)")
            rows = ((text, vector.tobytes()) for text, vector in vectors.items())
            database.executemany("insert or replace into texts values (?, ?)", rows)
