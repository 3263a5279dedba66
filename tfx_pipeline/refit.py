"""The step Refit: the blessed candidate goes on to train on the held-out rows."""

from tfx.components.util.model_utils import is_model_blessed
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Examples, Model, ModelBlessing
from tfx.utils import path_utils

from tfreq.config import parse_config
from tfreq.utils import storage
from tfreq.workflows.run_context import create_run_context
from tfreq.workflows.training_run import run_refit
from tfx_pipeline.funnel_options import FunnelOptions
from tfx_pipeline.log_snapshot import LogSnapshot
from tfx_pipeline.model_registry import get_run_directory, record_refit
from tfx_pipeline.trainer import copy_export, open_run_data


@component
def Refit(
    events: InputArtifact[Examples],
    candidate: InputArtifact[Model],
    gate: InputArtifact[ModelBlessing],
    model: OutputArtifact[Model],
    funnel_options: Parameter[str],
    root: Parameter[str],
) -> None:
    """TFX step that goes on to train the model `candidate` on its validation and test rows.

    This refit uses those held-out rows alone or with all other log rows. A warm start that has kept
    its initial weights trains no further. The step writes the run and its SavedModel to `model`, as
    a two-stage recommender if `funnel_options` name a ranker, and records it in the pipeline
    directory `root`. It does nothing unless `gate` has blessed `candidate`.
    """
    if not is_model_blessed(gate):
        return
    tested_run = get_run_directory(candidate.uri)
    refit_run = get_run_directory(model.uri)
    funnel = FunnelOptions.from_json(funnel_options)
    config = parse_config(tested_run.read_config(), values={"Run.refit": True}, may_import=True)
    # Only the export that is pushed is worth an IVF index.
    refit_config = config.override_settings({"Run.recall": 1.0}) if funnel.ranker_path else config
    context = create_run_context(refit_config, refit_run.path)
    run_refit(context, open_run_data(config, LogSnapshot(events.uri)), tested_run)
    export_base = refit_run.saved_model_directory
    if funnel.ranker_path:
        export_base = storage.join(model.uri, "funnel")
        funnel.copy_fit(gate.uri, refit_run)
        funnel.load_served_model(refit_run).export(export_base, recall=config.run.recall)
    copy_export(export_base, path_utils.serving_model_dir(model.uri))
    record_refit(root, candidate.uri, model.uri)
