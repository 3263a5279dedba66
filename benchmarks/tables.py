"""Generates the tables of the README and the docs from `benchmarks/results`. `make docs` runs it.

A page declares each table in a comment, and the text up to `<!-- end -->` is replaced:

    <!-- table real_logs logs settings=
    Log | {title}
    NDCG@10 | {tfreq_ndcg:.3f}
    -->
    <!-- end -->

The first line names a results file, and may go on with:

- More results files. Their rows add values to the rows whose case includes theirs.
- Filters, as `field=text` or `field!=text`.
- `transposed`, for a column for each row, and `no_method`, to omit the method below the table.

Each other line is a column's header and its template. A field with a `<field>_margin` is followed
by that margin. A cell is empty if the row lacks one of the template's fields.
"""

import re
from pathlib import Path
from typing import Any

from benchmarks.recording import (
    RESULTS_DIRECTORY,
    Method,
    ResultRow,
    format_markdown_header,
    format_markdown_row,
    read_rows,
)

ROOT = Path(__file__).parents[1]
TABLE_PATTERN = re.compile(r"^(<!-- table (.*?)\n-->\n).*?^<!-- end -->", re.MULTILINE | re.DOTALL)
FIELD_PATTERN = re.compile(r"\{([^:}]+):?([^}]*)\}")
FILTER_PATTERN = re.compile(r"(\w+)(!?=)(.*)")
OPTIONS = ("transposed", "no_method")


def list_pages() -> list[Path]:
    """Lists the Markdown pages that may declare tables."""
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def render_page(text: str, results_directory: Path = RESULTS_DIRECTORY) -> str:
    """Returns the `text` of a page with all its declared tables generated."""

    def render_match(match: re.Match[str]) -> str:
        """Returns one declaration, followed by its table and the end marker."""
        return f"{match[1]}\n{render_table(match[2], results_directory)}\n\n<!-- end -->"

    return TABLE_PATTERN.sub(render_match, text)


def render_table(declaration: str, results_directory: Path) -> str:
    """Returns the Markdown table of a `declaration`, with the method of its rows.

    Raises:
        ValueError: If a column is empty in all rows, as after a typo in a field or a filter.
    """
    first_line, *column_lines = declaration.splitlines()
    arguments = first_line.split()
    rows = select_rows(arguments, results_directory)
    columns = []
    for line in column_lines:
        header, template = line.split(" | ")
        texts = [format_template(template, row.case | row.values) for row in rows]
        if not any(texts):
            raise ValueError(f"No row of the table {first_line!r} has the fields of {template!r}.")
        columns.append([header, *texts])
    if "transposed" in arguments:
        grid = columns
    else:
        grid = [list(texts) for texts in zip(*columns, strict=True)]
    lines = [format_markdown_header(grid[0]), *map(format_markdown_row, grid[1:])]
    if "no_method" not in arguments:
        methods = dict.fromkeys(row.method for row in rows)
        lines += ["", *(f"- {format_method(method)}" for method in methods)]
    return "\n".join(lines)


def select_rows(arguments: list[str], results_directory: Path) -> list[ResultRow]:
    """Reads, joins and filters the rows that the `arguments` of a declaration name."""
    file_names = [word for word in arguments if "=" not in word and word not in OPTIONS]
    rows = read_rows(results_directory / f"{file_names[0]}.json")
    for file_name in file_names[1:]:
        for joined_row in read_rows(results_directory / f"{file_name}.json"):
            for row in rows:
                if joined_row.case.items() <= row.case.items():
                    row.values.update(joined_row.values)
    for argument in arguments:
        if match := FILTER_PATTERN.fullmatch(argument):
            field, operator, text = match.groups()
            keeps_equal = operator == "="
            rows = [
                row for row in rows if (str((row.case | row.values)[field]) == text) == keeps_equal
            ]
    return rows


def format_template(template: str, fields: dict[str, Any]) -> str:
    """Fills `template` from `fields`. Returns "" if one of its fields is missing or None."""
    if any(fields.get(name) is None for name, _ in FIELD_PATTERN.findall(template)):
        return ""

    def format_field(match: re.Match[str]) -> str:
        """Formats one field, and its margin if it has one."""
        name, format_spec = match.groups()
        text = format(fields[name], format_spec)
        margin = fields.get(f"{name}_margin")
        if margin is None:
            return text
        return f"{text} ± {format(margin, format_spec.removeprefix('+'))}"

    return FIELD_PATTERN.sub(format_field, template)


def format_method(method: Method) -> str:
    """Formats a method's command, hardware, commit and note as sentences."""
    text = f"`{method.command}`, on {method.hardware}"
    if method.commit:
        text += f", at commit {method.commit}"
    if method.note:
        return f"{text}. {method.note}"
    return f"{text}."


def main() -> None:
    """Rewrites the pages whose tables differ from the results."""
    for page in list_pages():
        text = page.read_text(encoding="utf-8")
        rendered_text = render_page(text)
        if rendered_text != text:
            page.write_text(rendered_text, encoding="utf-8")


if __name__ == "__main__":
    main()
