"""Attribute names that differ from the keys under which Keras saves the sublayers.

A weights file addresses a sublayer by the attribute that holds it, so renaming the attribute would
make existing files unreadable. `StoredAs` keeps the key. Two kinds of sublayers are addressed by
their class name instead, which must then stay: those in a list, and those that a `keras.Model`
holds in an attribute that sorts after "layers". An attribute that holds a variable can be renamed
freely, because a layer's variables are saved in the order of their creation.
"""

from typing import Any


class StoredAs:
    """Declares that an attribute of a `StoredKeysMixin` layer is saved under `key`.

    Example:
        >>> class Projection(StoredKeysMixin, keras.layers.Layer):
        ...     output_projection = StoredAs("combine")
        >>> layer = Projection()
        >>> layer.output_projection = keras.layers.Dense(4)
        >>> layer.output_projection is layer.combine
        True
    """

    def __init__(self, key: str) -> None:
        self.key = key

    def __get__(self, layer: object, layer_class: type) -> Any:
        """Returns the value that `layer` holds under the stored key."""
        if layer is None:
            return self
        return getattr(layer, self.key)


class StoredKeysMixin:
    """Enables `StoredAs` attributes. It must precede the Keras class in the list of bases."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets an attribute under its stored key, so that Keras tracks only that key."""
        declaration = getattr(type(self), name, None)
        if isinstance(declaration, StoredAs):
            name = declaration.key
        super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        """Lists the attributes without the `StoredAs` names: Keras saves what `dir` lists."""
        return [
            name
            for name in super().__dir__()
            if not isinstance(getattr(type(self), name, None), StoredAs)
        ]
