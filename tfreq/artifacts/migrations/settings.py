"""The settings that have changed between releases, as plain values by `Name.setting`."""

from collections.abc import Collection, Mapping
from typing import Any

from tfreq.models import SequenceModel

# The reader of formats 1 and 5 did not detect paired rows or placeholder users.
FORMAT_5_IMPLIED_SETTINGS: Mapping[str, Any] = {"Source.earlier_decisions": {"is_final": True}}
FORMAT_1_IMPLIED_SETTINGS: Mapping[str, Any] = {
    **FORMAT_5_IMPLIED_SETTINGS,
    "NextItem.memory": False,
    "NextItem.times": False,
    "NextItem.covisitation_start": False,
    "Data.recommend_new_items": False,
    "Click.counters": "none",
    "Click.calibrate": False,
}
# How format 1 read and sampled every log.
FORMAT_1_SAMPLING_SETTINGS: Mapping[str, Any] = {
    "Source.ties": "file",
    "Source.crawlers": "keep",
    "Click.whole_catalogue": True,
}
# The architecture settings that have changed, with their values in `next_item.gin` and `click.gin`.
_SHIPPED_ARCHITECTURE_SETTINGS: Mapping[str, Any] = {
    "HyTiFRec.max_length": 64,
    "HyTiFRec.use_attention": False,
    "HyTiFRec.use_shortcut": True,
    "FEDIN.max_length": 50,
}
FORMAT_1_RETUNED_SETTINGS = (
    *_SHIPPED_ARCHITECTURE_SETTINGS,
    "Run.refit",
    "NextItem.sampled_above",
    "NextItem.item_dropout",
    "NextItem.lookahead",
    "NextItem.split_baskets",
    "Training.learning_rate",
    "Training.embedding_decay",
    "Training.patience",
    "Training.min_gain",
)
# Format 1 stored these defaults even where the preset of `Source.dataset` replaced them.
_FORMAT_1_SOURCE_DEFAULTS: Mapping[str, Any] = {
    "Source.path": None,
    "Source.dataset": None,
    "Source.columns": None,
    "Source.column_names": None,
    "Source.encoding": "utf-8",
    "Source.time_format": None,
    "Source.year": None,
    "Source.features": None,
    "Source.item_table": None,
    "Source.user_table": None,
    "Source.keep": None,
    "Source.since": None,
    "Source.until": None,
    "Source.repeats": "collapse",
    "Source.min_user_events": 1,
    "Source.min_item_events": 1,
}
_FORMAT_1_MARKER_KEYS = (
    "Source.column_names",
    "Source.year",
    "Source.repeats",
    "Source.min_item_events",
)


def is_format_1_config(setting_keys: Collection[str]) -> bool:
    """Returns whether a config with `setting_keys` appears to come from run format 1 (tfreq 0.1.0).

    A config has no version of its own, and users pass stored ones as `--config`. The heuristic is
    that it has all `_FORMAT_1_MARKER_KEYS`, as format 1 listed every setting, and lacks the later
    setting `Source.ties`.
    """
    lists_all_settings = all(key in setting_keys for key in _FORMAT_1_MARKER_KEYS)
    return lists_all_settings and "Source.ties" not in setting_keys


def migrate_config_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config's `values`, converted to current settings if tfreq 0.1.0 stored it.

    The conversion drops that release's `Source` defaults, and adds the settings that reproduce its
    behavior. Those that reproduce its samples are added only if `Click.coin_flip` or
    `LeaveOneOut.all_items_known` is set, as in the papers' evaluation protocols. The values of any
    other config are returned unchanged.
    """
    migrated_values = dict(values)
    if not is_format_1_config(values):
        return migrated_values
    for key, default in _FORMAT_1_SOURCE_DEFAULTS.items():
        if key in values and values[key] == default:
            del migrated_values[key]
    migrated_values.update(FORMAT_1_IMPLIED_SETTINGS)
    # The papers' protocols require these settings, which format 1 did not have to state.
    if values.get("Click.coin_flip") or values.get("LeaveOneOut.all_items_known"):
        migrated_values.update(FORMAT_1_SAMPLING_SETTINGS)
    return migrated_values


def get_retained_model_settings(
    parent_model: SequenceModel, config_values: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the architecture settings that a warm start keeps from the trained `parent_model`.

    Only settings that changed between releases count, such as `HyTiFRec.max_length`. One is kept if
    `config_values` has the bundled config's current value and `parent_model` has another, because
    its weights would not fit otherwise.
    """
    parent_arguments = parent_model.get_config()
    retained_settings = {}
    for key, shipped_value in _SHIPPED_ARCHITECTURE_SETTINGS.items():
        class_name, _, argument_name = key.partition(".")
        if class_name != type(parent_model).__name__ or config_values.get(key) != shipped_value:
            continue
        parent_value = parent_arguments.get(argument_name, shipped_value)
        if parent_value != shipped_value:
            retained_settings[key] = parent_value
    return retained_settings
