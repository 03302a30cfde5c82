"""Writing users' text to CSV files, and reading it back."""

import re

# Where the decimal mark is a comma, a spreadsheet begins a new cell at each semicolon.
_START, _FORMULA = r"(?:^|(?<=;))", r"""(?=['"\s]*[-=+@\uff0d\uff1d\uff0b\uff20])"""
_BARE, _GUARDED = re.compile(_START + _FORMULA), re.compile(f"{_START}'{_FORMULA}")
_NEGATIVE = re.compile(r"-(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")


def text_cell(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula.

    >>> text_cell("=1+1"), text_cell("-1"), text_cell("ok"), text_cell("a;=1")
    ("'=1+1", '-1', 'ok', "a;'=1")
    """
    return text if _NEGATIVE.fullmatch(text) else _BARE.sub("'", text)


def cell_text(cell: str) -> str:
    """The text for which `text_cell` writes this cell.

    >>> cell_text("'=1+1"), cell_text(text_cell("'=1")), cell_text("'tis")
    ('=1+1', "'=1", "'tis")
    """
    if "'" not in cell:
        return cell
    return text if text_cell(text := _GUARDED.sub("", cell)) == cell else cell
