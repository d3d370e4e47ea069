"""Keeps text from becoming a formula in a CSV file."""


def csv_text(text: str) -> str:
    """The text for a cell of a CSV file, so that no spreadsheet runs it as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
