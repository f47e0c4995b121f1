"""The one exception that stands for bad input or an unsupported request."""


class FaithsumError(ValueError):
    """Something the caller can put right. The message names the cause."""
