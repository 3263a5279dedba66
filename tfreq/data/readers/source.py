"""The settings that say where a log is, how to read it and which of its rows to keep."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import pydantic

from tfreq.data.features import Feature
from tfreq.data.readers.detection.column_names import DEFAULT_COLUMN_NAMES, find_role_column
from tfreq.data.readers.rules.condition_syntax import list_condition_columns
from tfreq.errors import TfreqError
from tfreq.utils.validation import validate_fields


@dataclasses.dataclass(frozen=True)
class ReadingDecisions:
    """The decisions on how to read a log that are inferred from all of its rows.

    Attributes:
        row_pairs: `clicks` if a click is a second row after its impression, `types` if an event has
            a second row of another type, and otherwise `none`.
        anonymous_users: The user ids that are placeholders for many people.
        columns: The column of each role. A later log uses those that it has too.
        is_final: Whether these decisions apply whatever the rows show. A run that began before
            tfreq looked for such patterns needs that to resume on the same samples.
    """

    row_pairs: str = "none"
    anonymous_users: Sequence[str] = ()
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_final: bool = False

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Deserializes what a previous run detected about its log's format from the dict `stored`.

        The keys are `columns` (the detected column names), `row_pairs` (whether one event is logged
        as two rows), `anonymous_users` (ids shared by many visitors) and `is_final` (whether to
        apply these whatever a new log shows). An absent key gets its default, and an unknown key
        raises `TfreqError`.
        """
        if stored.keys() - {"row_pairs", "anonymous_users", "columns", "is_final"}:
            raise TfreqError(
                f"Source.earlier_decisions must have the keys of {cls().to_dict()}, and it is "
                f"{stored!r}. Leave it unset: tfreq fills it in."
            )
        return cls(
            row_pairs=stored.get("row_pairs", "none"),
            anonymous_users=stored.get("anonymous_users", ()),
            columns=stored.get("columns", {}),
            is_final=stored.get("is_final", False),
        )

    def to_dict(self) -> dict[str, Any]:
        """Serializes what was detected about a log's rows to a dict, for storage with a run.

        The keys are `row_pairs` (whether one event is logged as two rows, such as an impression and
        its click) and `anonymous_users` (ids shared by anonymous visitors). The fields `columns`
        and `is_final` are left out.
        """
        return {"row_pairs": self.row_pairs, "anonymous_users": list(self.anonymous_users)}


@dataclasses.dataclass(frozen=True)
class Source:
    """Where an interaction log is, how to read it, and which of its rows to keep.

    Args:
        path: The log to read. It can be a file, a directory, a glob pattern, or `tfds:NAME` for
            a TensorFlow dataset. `--data` sets it.
        dataset: The name of a public dataset, such as `ml-1m`. It supplies the settings for that
            dataset's raw files, and the default path `$TFREQ_DATA/<name>`. Any setting that you
            write yourself takes precedence.
        columns: Maps a role to the name of its column, as in `{'user': 'Buyer'}`, for columns that
            tfreq does not recognize. The roles are `user`, `item`, `time`, `label`, `weight`,
            `order` (which sorts events that have the same time) and `history` (the earlier items
            of a pre-joined example). None means that the log has no such column. `--column` sets
            it.
        column_names: The names of all columns, in order, for a text file that has no header.
        encoding: The encoding of text files. It can be any codec that Python knows, such as
            `cp1252` or `utf-16`.
        quote: The character that encloses a cell of a CSV file. Use `''` if quotes are ordinary
            characters in your file.
        escape: The character that comes before a quote inside a quoted cell. By default, tfreq
            accepts both a doubled quote and Spark's backslash.
        time_format: A `strptime` format for the time column, such as `%d/%m/%Y %H:%M`. You need it
            only if the times are ambiguous or are not recognized.
        year: The year to assume for times that have none. It applies only with `time_format`.
        features: The model's inputs besides the item id, as a list of `Feature` objects or of dicts
            with their arguments. By default, tfreq uses the columns that have a typical name for an
            item or user attribute, such as `brand` or `age`. An empty list means ids only.
        item_table: The path of a file with one row for each item, or for each of its versions: its
            id and its features.
        item_table_time: The column of `item_table` that says from when each row is valid. By
            default, a column such as `valid_from` or `date` is used if the rows of an item differ.
        user_table: The path of a file with one row for each user: the id and the features.
        keep: Maps a column to a value or a list of values, as in `{'action': ['view', 'buy']}`.
            Rows that have any other value in that column are dropped.
        where: A condition in the style of SQL, such as `quantity > 0`. Rows that do not meet it are
            dropped. `--where` sets it.
        since: The earliest time to keep, in ISO 8601 form. A date alone means the midnight at its
            start, and the default zone is UTC.
        until: The latest time to keep, in the form of `since`. Rows at that time are kept too.
        ties: How to treat a user's events that have the same time. With `basket`, none of them is
            in the history of another. With `file`, they are taken to have happened in file order.
            `file` also accepts a log without times whose rows are sorted by item id.
        crawlers: With `drop`, users who look like crawlers are left out. Such a user has at least
            100 rows, 2% of the log, and 8 times as many rows as the user at the 95th percentile.
            In a log with labels, the rows of a placeholder id for anonymous users are kept instead,
            as impressions without a history. With `keep`, each such id stays one user.
        repeats: How to treat repeated rows. `collapse` keeps one of the rows that have the same
            user, item, time and event features, in a log with times and without labels. `first`
            keeps only the first row in the file for each user and item. `keep` keeps all rows.
        min_user_events: Users with fewer rows than this are dropped. The counts include the test
            period, so use this only to reproduce a published protocol.
        min_item_events: Items with fewer rows than this are dropped. Both filters are repeated
            until all remaining users and items have enough rows (a k-core filter).
        row_pairs: Whether the log writes one event as two rows. With `merge`, a click labels the
            latest earlier impression of its user and item. In a log without labels and times, a
            row that repeats the previous item with another type is then history, but no target.
            With `separate`, each row is a separate event. With `auto`, the rows decide, and an
            unclear log is an error.
        earlier_decisions: Set by tfreq, not by the user, for warm starts, evaluation and
            prediction. It holds what was detected about pairs of rows and placeholder users in the
            log of an earlier run, and applies where this log is too short to decide.
        stated: The names of the settings that the user wrote, which `dataset` must not replace.
            tfreq fills this in when it reads a config.
        target: A condition in the syntax of `where` that selects the rows to predict, such as
            `event = 'purchase'`. All rows stay history, and the columns of the condition become
            event features. `--target` sets it.
        value: The column with the value of each row, such as `price`, in the log or in the item
            table. The model then ranks by expected value. `--value` sets it.
        keeps_label: Whether the label column stays the label if `target` names it. tfreq sets this
            for a click model when it reads a config.
    """

    path: str | None = None
    dataset: str | None = None
    columns: Mapping[str, str | Literal[False] | None] | None = None
    column_names: Sequence[str] | None = None
    encoding: str = "utf-8"
    quote: Annotated[str, pydantic.Field(max_length=1)] = '"'
    escape: Annotated[str, pydantic.Field(max_length=1)] | None = None
    time_format: str | None = None
    year: int | None = None
    features: Sequence[Feature | Mapping[str, Any]] | None = None
    item_table: str | None = None
    user_table: str | None = None
    keep: Mapping[str, Any] | None = None
    where: str | None = None
    since: str | None = None
    until: str | None = None
    ties: Literal["basket", "file"] = "basket"
    crawlers: Literal["drop", "keep"] = "drop"
    repeats: Literal["collapse", "first", "keep"] = "collapse"
    min_user_events: int = 1
    min_item_events: int = 1
    stated: Sequence[str] = dataclasses.field(default=(), compare=False)
    row_pairs: Literal["auto", "merge", "separate"] = "auto"
    earlier_decisions: Mapping[str, Any] | None = None
    target: str | None = None
    value: str | None = None
    item_table_time: str | None = None
    keeps_label: bool = False

    def __post_init__(self) -> None:
        """Validates the settings."""
        validate_fields(self)
        if unknown_roles := self.configured_columns.keys() - DEFAULT_COLUMN_NAMES.keys():
            raise TfreqError(
                f"{unknown_roles.pop()!r} is not a role that a column can have. The roles are "
                f"{', '.join(DEFAULT_COLUMN_NAMES)}. To use a column as a feature, set "
                "Source.features."
            )
        try:
            "".encode(self.encoding)
        except LookupError:
            raise TfreqError(
                f"Source.encoding is {self.encoding!r}, which Python does not know. Use a name "
                "such as 'utf-8', 'cp1252' or 'utf-16'."
            ) from None
        names = [feature.name for feature in self.parse_features() or ()]
        if len(set(names)) < len(names):
            raise TfreqError(
                f"Two features in Source.features have the same name: {', '.join(names)}."
            )

    @property
    def configured_columns(self) -> Mapping[str, str | None]:
        """The user's map of role (such as "user") to column name, from the setting `columns`.

        None, or False in the setting, means that the log has no such column. Unless `keeps_label`,
        the label is None if `target` names the label column, which then holds an event type.
        """
        columns = {
            role: None if name is False else name for role, name in (self.columns or {}).items()
        }
        if not self.keeps_label and find_role_column(self.target_columns, "label", columns):
            columns["label"] = None
        return columns

    @property
    def target_columns(self) -> list[str]:
        """The names of the columns in the condition `target`, as the user wrote them."""
        return list_condition_columns(self.target or "")

    def get_earlier_decisions(self) -> ReadingDecisions:
        """Returns what a previous run detected about its log, or the defaults if there was none.

        It parses the setting `earlier_decisions`: the column roles, the anonymous user ids, and
        whether one event is written as two rows.
        """
        return ReadingDecisions.from_dict(self.earlier_decisions or {})

    def parse_features(self) -> list[Feature] | None:
        """Returns the setting `features` as `Feature` objects, or None if it is unset."""
        if self.features is None:
            return None
        try:
            return [
                entry if isinstance(entry, Feature) else Feature(**entry) for entry in self.features
            ]
        except TypeError as error:
            raise TfreqError(
                "Source.features must be a list such as [{'name': 'brand', 'scope': 'item'}]: "
                f"{error}"
            ) from None
