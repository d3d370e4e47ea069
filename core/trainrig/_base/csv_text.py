"""Keeps text from becoming a formula in a CSV file."""

import re

_ID = re.compile(r"[-+@][\w.-]*")


def csv_text(text: str) -> str:
    """The text for a cell of a CSV file, so that no spreadsheet runs it. An id such as `-k7Qx` stays as it is."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not _ID.fullmatch(text) else text
