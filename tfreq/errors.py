"""The exceptions and warnings that tfreq raises for invalid input."""

_MAX_DISPLAYED_LENGTH = 100
_TRUNCATED_LENGTH = 80


class TfreqError(ValueError):
    """An error that the user can correct. Commands print its message without a traceback."""


class BadSettingsError(TfreqError):
    """The model cannot be built or trained with these settings, though others may work."""


class TooFewRowsError(TfreqError):
    """A warm start has too few new rows to split into training, validation and test rows."""


class BadValueError(TfreqError):
    """A raw value of a log that cannot be parsed. The reader adds its file and line.

    Args:
        value: The raw value.
        problem: The rest of a sentence whose subject is the value, such as "is not a number."
    """

    def __init__(self, value: str, problem: str) -> None:
        displayed_value = value
        if len(value) > _MAX_DISPLAYED_LENGTH:
            displayed_value = f"{value[:_TRUNCATED_LENGTH]}..."
        super().__init__(f"{displayed_value!r} {problem}")
        self.value = value


class UnknownValueWarning(UserWarning):
    """A request has a value of a feature or a filter that is not in the model's vocabulary."""
