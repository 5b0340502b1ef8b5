"""User-facing errors, in their own module so that catching one imports no database driver."""


class StoreError(Exception):
    """A database operation failed. The message is a complete sentence for the user."""
