"""`tfreq.load` and `Model`: a finished run as one Python object."""

import datetime
import functools
import os
from typing import Unpack

import pyarrow as pa

from tfreq.artifacts.run_directory import RunDirectory
from tfreq.data.readers.formats.store_path import parse_path
from tfreq.data.readers.writing import check_output_path, write_tables
from tfreq.errors import TfreqError
from tfreq.metrics.scores import build_metrics_table
from tfreq.models.registry import ModelReference, get_model_name
from tfreq.retrieval.ivf_index import DEFAULT_RECALL
from tfreq.serving.funnel import DEFAULT_CANDIDATE_COUNT
from tfreq.serving.index_tuning import build_tuned_index
from tfreq.serving.recommender import Recommender
from tfreq.serving.serving_module import ServingModule
from tfreq.utils.console import Console
from tfreq.utils.public_api import wrap_api_function
from tfreq.workflows.evaluate import evaluate
from tfreq.workflows.export import ExportJob
from tfreq.workflows.finished_run import FinishedRun
from tfreq.workflows.funnel import Funnel
from tfreq.workflows.options import Path, ReadingOptions, Table, get_frame
from tfreq.workflows.predict import predict
from tfreq.workflows.predict_in_partitions import PartitionedJob, predict_in_partitions


@wrap_api_function
def load(run: Path, model: ModelReference | None = None, *, recall: float = 1.0) -> "Model":
    """Opens a finished run, and returns a `Model`.

    Args:
        run: The run directory.
        model: If the run's model is not part of tfreq, its class or its name, such as
            `"my_package.MyModel"`. Loading a run imports no other code.
        recall: Below 1, `recommend` searches a large catalog approximately, as an export does.
    """
    return Model(RunDirectory(run), model, recall)


class Model(Recommender):
    """A trained model, as `tfreq.load` returns it. It takes and returns your own ids.

    Histories are oldest first unless they have `times`, and may differ in length. They may be
    lists, arrays, tensors or ragged tensors. Features are keyword arguments with an entry for each
    history, and one that is left out counts as missing. An unknown categorical value causes a
    `tfreq.UnknownValueWarning`. To replace the stored attributes of items, pass `history_<name>` or
    `candidates_<name>`.

    Attributes:
        task: `"next_item"` or `"click"`.
        model: The Keras model.
    """

    def __init__(
        self, directory: RunDirectory, model: ModelReference | None = None, recall: float = 1.0
    ) -> None:
        trained = directory.load_model(model)
        super().__init__(trained, build_tuned_index(trained, recall, Console(stderr=True)))
        self._directory = directory
        self._model_name = None if model is None else get_model_name(model)

    @wrap_api_function
    def evaluate(
        self, data: Table = None, *, quiet: bool = False, **options: Unpack[ReadingOptions]
    ) -> pa.Table:
        """Returns the test metrics, as an Arrow table with one row and a column for each metric.

        If the log has rows that are newer than the run's whole log, those are scored. Otherwise the
        run's test split is. A row that the model was trained on is never scored.
        The metrics that begin with `serving_default_` are for requests without times or
        impressions, if the model reads any.

        Args:
            data: A log, as a path or a data frame. By default it is the run's own.
            quiet: Whether to print nothing.
            options: `columns`, `where` and `bindings`, as for `tfreq.fit`.
        """
        run = FinishedRun(self._directory, self._trained, data, quiet, **options)
        return build_metrics_table(evaluate(run).compute_metrics())

    @wrap_api_function
    def predict(
        self,
        data: Table,
        k: int = 10,
        *,
        candidates: Table = None,
        now: float | str | datetime.date | None = None,
        out: Path | None = None,
        spark: str | None = None,
        partitions: int | None = None,
        quiet: bool = False,
        **options: Unpack[ReadingOptions],
    ) -> pa.Table | None:
        """Returns the predictions for a whole log, as an Arrow table.

        A next-item model gives the columns `user`, `rank`, `item` and `score`. A click model gives
        `user`, `item`, `time` and `probability`, for each row of the log or of `candidates`.

        Args:
            data: A log, as a path or a data frame.
            k: How many items each user gets from a next-item model.
            candidates: The pairs of user and item that a click model scores, each after the user's
                whole log. It is a path or a data frame.
            now: The time for which items are recommended or `candidates` are scored, as a datetime
                or in any form that a log may have. By default it is just after the log's newest
                row. For a next-item model it must not be earlier than that row.
            out: A `.csv` or `.parquet` file. The predictions are then written there in chunks, and
                nothing is returned.
            spark, partitions: As for `tfreq.workflows.prepare`. With either, the log may have any
                size, and `out` is a directory of Parquet files.
            quiet: Whether to print nothing.
            options: `columns`, `where` and `bindings`, as for `tfreq.fit`.
        """
        run = FinishedRun(self._directory, self._trained, data, quiet, **options)
        if spark or partitions is not None:
            if out is None or candidates is not None:
                raise TfreqError("Predicting in partitions needs --out, and takes no --candidates.")
            job = PartitionedJob(os.fspath(out), spark, partitions, self._model_name)
            row_count = predict_in_partitions(run, get_frame(data), k, now, job)
        elif out is None:
            return pa.concat_tables(predict(run, k, candidates, now))
        else:
            path = parse_path(out)
            check_output_path(path)
            row_count = write_tables(predict(run, k, candidates, now), path)
        Console(quiet).log_info(f"Wrote {row_count:,} rows to {out}")
        return None

    @wrap_api_function
    def export(
        self,
        out: Path,
        format: str | None = None,
        *,
        k: int = 10,
        items: Table = None,
        withdraw_unlisted: bool = False,
        data: Table = None,
        recall: float = DEFAULT_RECALL,
        signature: str = "serving_default",
        quiet: bool = False,
        **options: Unpack[ReadingOptions],
    ) -> str:
        """Exports the model for TF Serving or for ONNX, and returns the path that was written.

        Args:
            out: For a SavedModel, the directory that gets the next version. For ONNX, the file.
            format: `"saved_model"` or `"onnx"`. By default it is ONNX if `out` ends in `.onnx`.
            k: How many items the signature `serving_default` returns.
            items: An item table with newer attributes or new items, as a path or a data frame.
            withdraw_unlisted: Whether the items that are not in `items` are never recommended.
            data: A newer log, from which popularity and count features are recomputed.
            recall: The fraction of the top 100 items that the search in a large catalog must find.
                With 1, the search is always exact.
            signature: The one signature that an ONNX file holds. `serving_default`, `recommend`
                and `user_vector` take times and impressions as optional inputs there.
            quiet: Whether to print nothing.
            options: `columns`, `where` and `bindings`, as for `tfreq.fit`. They apply to `items`
                and `data`.
        """
        run = FinishedRun(self._directory, self._trained, data, quiet, **options)
        job = ExportJob(out, format, signature, items, withdraw_unlisted, recall, Console(quiet))
        return job.write([run], functools.partial(ServingModule, k=k))

    @wrap_api_function
    def reranked_by(
        self,
        ranker: "Model | Path",
        num_candidates: int = DEFAULT_CANDIDATE_COUNT,
        *,
        order: str | None = None,
    ) -> Funnel:
        """Returns the `Funnel` in which this next-item model retrieves, and a click model ranks.

        Args:
            ranker: The click model, or its run directory.
            num_candidates: How many items are retrieved, unless a request says otherwise.
            order: With `"fitted"`, a ranker that reads both models sorts the candidates, if it
                beats the next-item model on validation rows. It is fitted at the first use, and
                stored in this run's directory. With `"click"`, the click model alone sorts them.
                The default is `"fitted"`, unless earlier releases trained both runs.
        """
        if not isinstance(ranker, Model):
            ranker = load(ranker)
        return Funnel(
            (self._directory, self._trained),
            (ranker._directory, ranker._trained),
            num_candidates,
            order,
            self._index,
        )
