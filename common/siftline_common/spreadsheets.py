"""Writing users' text to CSV files, and reading it back."""

import re

_FORMULA = re.compile(r"['\s]*[-=+@]")
_NEGATIVE = re.compile(r"-(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


def text_cell(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula.

    >>> text_cell("=1+1"), text_cell("-1"), text_cell("ok")
    ("'=1+1", '-1', 'ok')
    """
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE.fullmatch(text) else text


def cell_text(cell: str) -> str:
    """The text for which `text_cell` writes this cell.

    >>> cell_text("'=1+1"), cell_text(text_cell("'=1")), cell_text("'tis")
    ('=1+1', "'=1", "'tis")
    """
    return cell[1:] if cell.startswith("'") and text_cell(cell[1:]) == cell else cell
