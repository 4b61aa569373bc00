"""A second place for results that took long to compute and could not be written where they belong."""

import tempfile
from pathlib import Path


def rescue(text: str, what: str, suffix: str) -> str:
    """Write the text to a new temporary file. Gives a sentence that says where it is, or that this failed too."""
    path = None
    try:
        with tempfile.NamedTemporaryFile("wb", prefix=f"instep-{what}-", suffix=suffix, delete=False) as file:
            path = Path(file.name)
            file.write(text.encode())
    except OSError as error:
        if path:
            path.unlink(missing_ok=True)
        return f"Nor could the {what} be kept in a temporary file: {error.strerror}."
    return f"The {what} are kept in {path}."
