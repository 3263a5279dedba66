"""The stored fit of a funnel: one file in the retriever's run directory for each click run."""

import dataclasses
import hashlib
import io
import zipfile

import numpy as np

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.data.examples.trained_rows import TrainedRows
from tfreq.errors import TfreqError
from tfreq.ranking.funnel_ranker import FunnelRanker
from tfreq.utils import storage

FUNNELS_DIRECTORY = "funnels"
DIGEST_LENGTH = 16


@dataclasses.dataclass(frozen=True)
class FunnelFit:
    """What validation has decided for a funnel.

    Attributes:
        ranker: None if the funnel serves the retriever's order.
        rows: The log rows that the decision was made on, which are never tested on.
        summary: Sentences with the decision and its validation scores.
    """

    ranker: FunnelRanker | None
    rows: TrainedRows
    summary: tuple[str, ...]

    @property
    def has_rows(self) -> bool:
        """Whether there were rows to decide on. If not, the retriever's order is only a default."""
        return self.rows.row_hashes is not None and len(self.rows.row_hashes) > 0


def compute_run_digest(directory: RunDirectory) -> str:
    """Returns a hash that identifies the finished run in `directory`, wherever it is moved."""
    return hashlib.sha256(storage.read_bytes(directory.metrics_path)).hexdigest()


def get_fit_path(retriever: RunDirectory, ranker: RunDirectory, num_candidates: int) -> str:
    """Returns the path of the fit for the click run `ranker` on `num_candidates` candidates."""
    file_name = f"{compute_run_digest(ranker)[:DIGEST_LENGTH]}-{num_candidates}.npz"
    return storage.join(retriever.path, FUNNELS_DIRECTORY, file_name)


def write_funnel_fit(path: str, fit: FunnelFit) -> None:
    """Writes `fit` atomically, as plain arrays. Their names are part of the stored format."""
    assert fit.rows.row_hashes is not None
    arrays = {"summary": np.array(fit.summary, str), "row_hashes": fit.rows.row_hashes}
    if fit.rows.end_time is not None:
        arrays["end_time"] = np.array(fit.rows.end_time)
    if fit.ranker:
        arrays |= fit.ranker.to_arrays()
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **arrays)
    storage.write_bytes(path, content.getvalue())


def read_funnel_fit(path: str) -> FunnelFit:
    """Reads the file that `write_funnel_fit` wrote. A corrupt one raises `TfreqError`."""
    content = storage.read_bytes(path)
    try:
        arrays = dict(np.load(io.BytesIO(content)))
        end_time = float(arrays["end_time"]) if "end_time" in arrays else None
        return FunnelFit(
            ranker=FunnelRanker.from_arrays(arrays) if "feature_names" in arrays else None,
            rows=TrainedRows(end_time, arrays["row_hashes"]),
            summary=tuple(arrays["summary"].tolist()),
        )
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise TfreqError(f"{path} is corrupt. Delete it to fit the funnel again.") from error
