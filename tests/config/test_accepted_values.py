"""Values that are looser than a setting's annotation, but usable, are accepted and stored."""

import typing

import numpy as np
import pytest

from tfreq import TfreqError
from tfreq.config import parse_config, read_config
from tfreq.models import NextItemModel


class LooselyAnnotated(NextItemModel):
    """A custom model whose annotations do not describe its defaults exactly."""

    def __init__(
        self,
        units: tuple[int] = (64, 32),
        rates: dict[str, int] | None = None,
        scale: "int" = 0.5,
        mode: typing.Literal["sum"] = "mean",
        **kwargs,
    ):
        super().__init__(**kwargs)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("Data.max_eval_samples", 10**10),
        ("Data.replay", False),
        ("NextItem.item_dropout", False),
        ("NextItem.ks", [1, 5]),
        ("HyTiFRec.window", (0.5, 3.0)),
        ("Source.columns", {"label": False}),
        ("Training.learning_rate", 1),
        ("Training.epochs", np.int64(3)),
    ],
)
def test_usable_value_survives_the_stored_config(key, value):
    config = read_config("next_item", values={key: value})
    assert parse_config(config.text).get_values()[key] == value


def test_bool_must_meet_the_range_of_a_number():
    with pytest.raises(TfreqError, match=r"Training.epochs must be .*, not False"):
        read_config("next_item", ["Training.epochs = False"])


def test_only_the_outer_type_of_a_custom_models_setting_is_checked():
    values = {"Run.model": f"{__name__}.LooselyAnnotated", "LooselyAnnotated.rates": {"a": 0.5}}
    config = read_config("next_item", values=values)
    assert parse_config(config.text, may_import=True).model_settings == config.model_settings
    with pytest.raises(TfreqError, match=r"LooselyAnnotated.units must be .*tuple, not 8"):
        read_config("next_item", ["LooselyAnnotated.units = 8"], values)
