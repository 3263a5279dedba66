"""The signatures of an exported click model."""

import keras
import tensorflow as tf

from tfreq.data.inputs import CANDIDATES, HISTORY
from tfreq.models import ClickModel
from tfreq.ranking.top_k import select_top_k
from tfreq.retrieval.filters import EligibilityFilter
from tfreq.serving.context import Request, ServingContext, SignatureFunction, assign_oov_indices
from tfreq.serving.count_inputs import build_request_count_inputs
from tfreq.tasks.click.values import EXPECTED_VALUES
from tfreq.tensors.rowwise import to_row_pairs
from tfreq.utils.ids import PADDING

# The pairs of request and candidate that are scored together: few enough to fit the CPU cache.
CHUNK_PAIR_COUNT = 256


def score_candidates(context: ServingContext, request: Request) -> Request:
    """Scores the candidates of a serving request with the click model.

    Returns `probabilities` `[B, C]` for the click, and `probabilities_<label>` for each additional
    label. A model with item values also returns `expected_values`, the click probabilities
    times those values. Padding candidates get 0.
    """
    inputs, item_indices = context.encode_request(request)
    candidate_indices = item_indices[CANDIDATES.name]
    if context.model.counters:
        inputs["counters"] = build_request_count_inputs(context, request, inputs, candidate_indices)
    logits = context.get_shared_graph(_compute_logits)(inputs)
    probabilities = tf.sigmoid(logits)
    mask = candidate_indices > PADDING
    outputs = {
        name: tf.where(mask, probabilities[:, :, label_index], 0.0)
        for label_index, name in enumerate(context.schema.format_label_names("probabilities"))
    }
    if item_values := context.model.item_values:
        values = context.vocabularies.apply_dated_values(
            item_values.call(candidate_indices), candidate_indices, request
        )
        values = tf.where(mask, values, 0.0)
        outputs[EXPECTED_VALUES] = item_values.compute_expected_values(logits[:, :, 0], values)
    return outputs


def recommend_candidates(context: ServingContext, request: Request) -> Request:
    """Returns each user's top k candidates in a serving `request`, ranked by click probability.

    Outputs `items` (raw ids) and `probabilities`, both `[B, max(k)]` and best first. A model with
    item values ranks by `expected_values`, and returns those too. Candidates that fail the
    request's filters or repeat an earlier one are left out.
    """
    outputs = score_candidates(context, request)
    scores = outputs.get(EXPECTED_VALUES, outputs["probabilities"])
    top_k = select_top_k(scores, compute_eligibility_mask(context, request), request["k"])
    return {"items": top_k.gather(request[CANDIDATES.name], fill_value="")} | {
        name: top_k.gather(values, fill_value=0.0)
        for name, values in outputs.items()
        if name in ("probabilities", EXPECTED_VALUES)
    }


SIGNATURES: dict[str, SignatureFunction] = {
    "serving_default": score_candidates,
    "recommend": recommend_candidates,
}


def _compute_logits(model: ClickModel, inputs: Request) -> tf.Tensor:
    """Returns the click model's logits `[B, C, num_labels]` for the encoded request `inputs`.

    The candidates are scored in chunks of about `CHUNK_PAIR_COUNT` user-candidate pairs.
    """
    # These stay outside the loop, also because onnxruntime copies every table that a loop reads.
    summary = model.encode(inputs)
    vectors = model.embed_candidates(inputs)
    row_count = tf.shape(vectors.items)[0]
    candidate_count = tf.shape(vectors.items)[1]
    label_count = model.head.units[-1]
    chunk_size = tf.maximum(CHUNK_PAIR_COUNT // tf.maximum(row_count, 1), 1)
    # The iterations of a loop that reads no variable can run in parallel.
    weight_values = [
        (weight, tf.identity(weight.value))
        for weight in model.weights
        if not model.is_embedding_table(weight)
    ]

    def append_chunk(start: tf.Tensor, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Scores the next chunk of a request's candidates, as the body of a `tf.while_loop`.

        The chunk begins at candidate index `start`. Returns the next chunk's start, and the
        `logits` so far, `[B, n, num_labels]`, with this chunk's logits appended.
        """
        stop = start + chunk_size
        with keras.StatelessScope(weight_values):
            chunk_logits = model.score_labels(summary, vectors.slice_candidates(start, stop))
        return stop, tf.concat([logits, chunk_logits], axis=1)

    _, logits = tf.while_loop(
        lambda start, _: start < candidate_count,
        append_chunk,
        (0, tf.zeros([row_count, 0, label_count])),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, None, label_count])),
        parallel_iterations=4,
    )
    return logits


def compute_eligibility_mask(context: ServingContext, request: Request) -> tf.Tensor:
    """Returns a mask `[B, C]` of the request's candidates that may be recommended.

    A candidate must pass the `allow`, `block`, `exclude_seen`, attribute and item availability
    filters, and must not repeat an earlier candidate of the same batch entry.
    """
    list_names = (CANDIDATES.name, HISTORY.name, "allow", "block")
    catalog_indices = {name: context.lookup_items(request[name]) for name in list_names}
    # The filters also apply to items that are not in the catalog.
    indices, _ = assign_oov_indices(catalog_indices, request, context.catalog.size)
    history = indices[HISTORY.name]
    seen = to_row_pairs(history, (history > PADDING) & request["exclude_seen"][:, None])
    blocked = to_row_pairs(indices["block"], indices["block"] > PADDING)
    eligibility_filter = EligibilityFilter(
        excluded=tf.concat([seen, blocked], axis=0),
        allowed=to_row_pairs(indices["allow"], indices["allow"] > PADDING),
        item_filter=context.item_filter,
        attribute_filter=context.encode_attribute_filter(request),
    )
    candidates = indices[CANDIDATES.name]
    return eligibility_filter.compute_mask(candidates) & _mark_first_occurrences(candidates)


def _mark_first_occurrences(item_indices: tf.Tensor) -> tf.Tensor:
    """Returns a mask `[B, C]` of the first occurrence of each item index in each batch entry."""
    row_count = tf.cast(tf.shape(item_indices)[0], tf.int64)
    row_item_keys = tf.cast(item_indices, tf.int64) * row_count + tf.range(row_count)[:, None]
    _, codes = tf.unique(tf.reshape(row_item_keys, [-1]))
    # ONNX has no segment minimum, so a stable sort finds the first entry of each code.
    sorted_codes, order = tf.math.top_k(-tf.cast(codes, tf.float32), tf.size(codes))
    previous_codes = tf.concat([[1.0], sorted_codes], axis=0)[:-1]
    first_indices = tf.gather(order, tf.where(tf.not_equal(sorted_codes, previous_codes))[:, 0])
    is_first = tf.equal(tf.gather(first_indices, codes), tf.range(tf.size(codes)))
    return tf.reshape(is_first, tf.shape(item_indices))
