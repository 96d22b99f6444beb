"""The path under which `SearchArguments` is documented."""

from keras_xformer.tasks.search_options import SearchArguments

__all__ = ["SearchArguments"]
