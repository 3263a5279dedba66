"""tfreq's Keras 3 models inside TensorFlow Recommenders, which is built on Keras 2.

Set `TF_USE_LEGACY_KERAS=1` before TensorFlow is imported. `import keras` stays Keras 3.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfreq.errors import TfreqError

try:
    import tf_keras
except ImportError:
    raise TfreqError(
        "This needs the tfrs extra: pip install '.[tfrs]' in tfreq's directory."
    ) from None


class Tower(tf_keras.layers.Layer):
    """A built Keras 3 layer or model as a Keras 2 layer, with its variables and its losses.

    Args:
        inner: It must be built; tfreq's models are from the start.
        function: What to call instead of `inner`, such as its `encode`. It takes the inputs and
            `training`.
    """

    def __init__(
        self, inner: keras.Layer, function: Callable[..., Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not inner.built:
            raise TfreqError(
                f"Build {inner.name} before you wrap it, so that it has its variables."
            )
        # Behind functions, where Keras 2 does not find the layer: it cannot track or save it.
        self._call_inner = lambda *args, **kwargs: (function or inner)(*args, **kwargs)
        self._inner_losses = lambda: inner.losses
        self.inner_variables = [variable.value for variable in inner.variables]

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        """Returns the wrapped Keras 3 layer's output, and adds its losses to this Keras 2 layer."""
        outputs = self._call_inner(inputs, training=bool(training))
        for loss in self._inner_losses():
            self.add_loss(loss)
        return outputs


def query_tower(model: keras.Model) -> Tower:
    """Wraps a next-item `model` as a TFRS query tower, from histories to user vectors `[B, D]`."""
    return Tower(model, model.encode)


def item_tower(model: keras.Model) -> Tower:
    """Wraps the item embeddings of a next-item `model` as a TFRS candidate tower.

    The tower maps item indices `[n]`, or `[n, F]` with attribute indices, to vectors `[n, D]`.
    """

    def embed_items(items: tf.Tensor, training: bool) -> tf.Tensor:
        """Returns the item embeddings `[n, D]` for the indices `items`, `[n]` or `[n, F]`."""
        return model.embed_items(items[:, None] if len(items.shape) == 1 else items)

    return Tower(model.items, embed_items)
