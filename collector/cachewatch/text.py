"""Escapes user-supplied text for safe output to a terminal."""


def escape_control_characters(text: str) -> str:
    """Replace each non-printable character in `text` with its backslash escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
