"""The signatures of an exported next-item model."""

import tensorflow as tf

from tfreq.data.inputs import HISTORY, NOW, TIMES, K
from tfreq.features.event_types import find_event_slots
from tfreq.features.user_history import UserHistory
from tfreq.serving.context import Request, ServingContext, SignatureFunction, assign_oov_indices
from tfreq.tensors.rowwise import to_row_pairs
from tfreq.utils.ids import PADDING


def recommend_items(
    context: ServingContext, request: Request, with_features: bool = False
) -> Request:
    """Returns the top k `items` (raw ids) and their `scores` for each history in `request`.

    It applies the request's `exclude_seen`, `allow`, `block` and attribute filters, and the
    reranker if the model has one. With `with_features`, a reranker also returns the items' ranking
    `features` `[B, max(k), F]`, in the order of its feature names. A funnel reads them.
    """
    inputs, item_lists = context.encode_request(request)
    for name in "block", "allow":
        if name in request:
            item_lists[name] = context.lookup_items(request[name])
    if context.reranker:
        # The reranker can return an id of the history that the catalog lacks.
        item_lists, oov_ids = assign_oov_indices(item_lists, request, context.catalog.size)
    history_items = item_lists[HISTORY.name]
    user_embeddings, history = _encode_history(context, request, inputs, history_items)
    filters = _build_filters(context, request, item_lists)
    k = request.get(K.name)
    if not context.reranker:
        return context.retrieve_top_k(user_embeddings, k, *filters)
    if k is None:
        k = tf.fill(tf.shape(history_items)[:1], context.k)
    items, scores, *features = context.reranker.rerank(
        user_embeddings, history, k, *filters, with_features=with_features
    )
    response = context.decode_top_k(items, scores, k, oov_ids)
    return response | {"features": features[0]} if with_features else response


def embed_users(context: ServingContext, request: Request) -> Request:
    """Returns {"vectors": the user embeddings `[B, D]`} for the histories in `request`.

    These are the network's outputs, to which no reranker is applied.
    """
    inputs, item_lists = context.encode_request(request)
    user_embeddings, _ = _encode_history(context, request, inputs, item_lists[HISTORY.name])
    return {"vectors": user_embeddings}


SIGNATURES: dict[str, SignatureFunction] = {
    "serving_default": recommend_items,
    "recommend": recommend_items,
    "user_vector": embed_users,
}


def _encode_history(
    context: ServingContext, request: Request, inputs: Request, history_items: tf.Tensor
) -> tuple[tf.Tensor, UserHistory]:
    """Runs the network on the request's histories, to get the user embeddings `[B, D]`.

    Returns them with a `UserHistory`: each user's item indices and event timestamps, not truncated
    to the network's maximum length. `inputs` is the encoded `request`, and `history_items` has the
    item indices. Timestamps are used only if the request has them and the model was trained with
    them.
    """
    model = context.model
    feature_ids = [
        inputs["events"][..., slot] for slot in find_event_slots(context.schema).values()
    ]
    if model.timed and TIMES.name in request:
        history = UserHistory.from_request(
            history_items, request[TIMES.name], request[NOW.name], feature_ids
        )
        gaps = history.compute_time_delta_buckets(history_items, model.max_length)
        inputs = inputs | {"gaps": gaps}
    else:
        history = UserHistory.from_request(
            history_items, times=None, now=None, feature_ids=feature_ids
        )
        now = request.get(NOW.name)
        if now is not None and now.dtype == NOW.dtype:  # a feature of that name is never float64
            history = history._replace(attribute_time=tf.floor(now))
    return context.get_shared_graph(type(model).encode)(inputs), history


def _build_filters(
    context: ServingContext, request: Request, item_lists: Request
) -> list[tf.Tensor]:
    """Returns the tensors that restrict which items retrieval may return for `request`.

    The list has one to three tensors. The first has the (batch index, item index) pairs to exclude:
    the input `block`, and the history if `exclude_seen` is on. The pairs of `allow` and the mask of
    accepted attribute values follow if the request has them; the mask never comes without `allow`.
    `item_lists` has the item indices of the request's item lists, by input name.
    """
    history_items = item_lists[HISTORY.name]
    exclude_seen = context.exclude_seen
    if "exclude_seen" in request:
        exclude_seen = request["exclude_seen"][:, None]
    excluded = to_row_pairs(history_items, (history_items > PADDING) & exclude_seen)
    if "block" in item_lists:
        blocked = to_row_pairs(item_lists["block"], item_lists["block"] > PADDING)
        excluded = tf.concat([excluded, blocked], axis=0)
    filters = [excluded]
    if "allow" in item_lists:
        filters.append(to_row_pairs(item_lists["allow"], item_lists["allow"] > PADDING))
    attribute_filter = context.encode_attribute_filter(request)
    if attribute_filter is not None:
        filters.append(attribute_filter)
    return filters
