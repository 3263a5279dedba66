"""Exports finished runs: refreshes their catalog and counts, indexes the items, and writes."""

import dataclasses
import os
from collections.abc import Callable, Sequence

from tfreq.artifacts.trained_model import TrainedModel
from tfreq.errors import TfreqError
from tfreq.serving import onnx, saved_model
from tfreq.serving.index_tuning import build_tuned_index
from tfreq.serving.onnx_size import check_file_size, count_variable_bytes
from tfreq.serving.signature import Servable
from tfreq.utils.console import Console
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.options import Path, Table
from tfreq.workflows.refresh import apply_item_table, refresh_counts


@dataclasses.dataclass(frozen=True)
class ExportJob:
    """One export of a model or a funnel. `Model.export` documents the fields."""

    out: Path
    format: str | None
    signature: str
    items: Table
    withdraw_unlisted: bool
    recall: float
    console: Console

    def write(self, runs: Sequence[FinishedRun], create_servable: Callable[..., Servable]) -> str:
        """Exports the models of `runs` as one SavedModel or ONNX file, and returns its path.

        A newer log or item table is applied first, and a next-item model with a large catalog may
        get an IVF index for approximate search.

        Args:
            runs: One run, or the retriever's and the ranker's runs of a two-stage recommender.
            create_servable: Creates the module to export from the model of each run, and the
                keywords `index` and `for_onnx`.
        """
        path = os.path.expanduser(self.out)
        for_onnx = self._choose_format(path) == "onnx"
        if for_onnx:
            onnx.check_prerequisites(path)
            self._check_onnx_embedding_size([run.trained for run in runs])
        models = self._refresh_models(runs)
        index = build_tuned_index(models[0], self.recall, self.console)
        servable = create_servable(*models, index=index, for_onnx=for_onnx)
        if for_onnx:
            return onnx.export(servable, path, self.signature)
        return saved_model.export(servable, path)

    def _choose_format(self, path: str) -> str:
        """Returns the export format, `saved_model` or `onnx`. Any other raises `TfreqError`.

        If the user has named none, it is `onnx` for a `path` that ends in `.onnx`.
        """
        name = self.format or ("onnx" if path.lower().endswith(".onnx") else "saved_model")
        if name not in ("saved_model", "onnx"):
            raise TfreqError(f"The format must be 'saved_model' or 'onnx', not {name!r}.")
        return name

    def _check_onnx_embedding_size(self, models: Sequence[TrainedModel]) -> None:
        """Raises `TfreqError` if the item embeddings of `models` exceed an ONNX file's size limit.

        It fails before the slow indexing. If approximate search is allowed (a next-item model with
        `recall` below 1), they count at half precision.
        """
        embeddings = [trained.model.items.tables[0].embeddings for trained in models]
        byte_count = count_variable_bytes(embeddings)
        may_use_half_precision = self.recall < 1 and models[0].task.retrieves
        check_file_size(byte_count // 2 if may_use_half_precision else byte_count)

    def _refresh_models(self, runs: Sequence[FinishedRun]) -> list[TrainedModel]:
        """Returns the models of `runs`, updated from any newer log and item table of this export.

        Popularity, co-visitation, and impression and click counts are recomputed from the log. The
        table adds items and updates their attributes. The option `withdraw_unlisted` (never
        recommend items that the table lacks) raises `TfreqError` without a table.
        """
        if self.withdraw_unlisted and self.items is None:
            raise TfreqError("--withdraw-unlisted needs the item table, as --items.")
        models = refresh_counts(runs, self.console)
        if self.items is None:
            return models
        sources = [run.source for run in runs]
        return apply_item_table(models, sources, self.items, self.withdraw_unlisted, self.console)
