"""Checks that interrupted work resumes with the settings and the data that it began with."""

import difflib

from tfreq.errors import TfreqError


def check_fingerprint(subject: str, kind: str, stored_fingerprint: str, fingerprint: str) -> None:
    """Raises `TfreqError` if a job is resumed with another config or data than it began with.

    A fingerprint is a multi-line text that describes them. The error shows the differing lines.

    Args:
        subject: The work that is resumed, as the subject of the error message.
        kind: What the fingerprints describe, such as `config`. For `data`, only the last line is
            compared. It is a digest, whereas the wording of the others depends on the release.
        stored_fingerprint: The fingerprint with which the work began.
        fingerprint: The fingerprint of the current command.
    """
    stored_lines = stored_fingerprint.splitlines()
    lines = fingerprint.splitlines()
    first_compared_line = -1 if kind == "data" else 0
    if stored_lines[first_compared_line:] == lines[first_compared_line:]:
        return
    difference = "\n".join(line for line in difflib.ndiff(stored_lines, lines) if line[0] in "+-")
    raise TfreqError(
        f"{subject} began with other {kind}:\n{difference}\n"
        f"Resume it with the earlier {kind}, or choose another --out."
    )
