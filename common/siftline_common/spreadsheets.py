"""Writing users' text to CSV files."""


def text_cell(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the cell as a formula.

    >>> text_cell("=1+1"), text_cell("-1"), text_cell("ok")
    ("'=1+1", '-1', 'ok')
    """
    is_negative_number = text.startswith("-") and text[1:].replace(".", "", 1).isdecimal()
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not is_negative_number
    return f"'{text}" if is_formula else text
