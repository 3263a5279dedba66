"""The baselines' equations in NumPy float64, for one embedded history `x` without padding."""

import numpy as np
from scipy.special import expit

from tests.layers.reference import (
    add_and_normalize,
    apply_encoder,
    apply_feed_forward,
    apply_hybrid_filter,
    apply_layer_norm,
    apply_linear,
    apply_mlp,
    compute_softmax,
    embed_fields,
    pad_left,
    project_heads,
    read_weight,
    split_heads,
)


def apply_attention_scores(scores, values, causal):
    """Sums `values` with the softmax of `scores`, hiding later positions if `causal`."""
    is_hidden = np.triu(np.ones(scores.shape, dtype=bool), 1) & causal
    return compute_softmax(np.where(is_hidden, -np.inf, scores)) @ values


def compute_attention(heads, causal):
    """Concatenates the scaled dot-product attention of each head's query, key and value."""
    return np.hstack(
        [
            apply_attention_scores(query @ key.T / np.sqrt(key.shape[1]), value, causal)
            for query, key, value in heads
        ]
    )


def apply_self_attention(block, x, causal=True):
    """Applies the attention of an `AttentionBlock`, with its residual connection."""
    attended = compute_attention(project_heads(block.attention, x), causal)
    update = apply_linear(block.attention.output_projection, attended)
    return add_and_normalize(block.attention_add_norm, x, update)


def apply_filtering(layer, x):
    """Applies a `Filtering` layer."""
    return add_and_normalize(layer.filter_add_norm, x, apply_hybrid_filter(layer.hybrid_filter, x))


def apply_causal_block(block, x):
    """Applies SASRec's block."""
    return apply_feed_forward(block, apply_self_attention(block, x))


def apply_bidirectional_block(block, x):
    """Applies BERT4Rec's block."""
    return apply_feed_forward(block, apply_self_attention(block, x, causal=False))


def apply_fmlp_block(block, x):
    """Applies an `FMLPBlock`."""
    return apply_feed_forward(block, apply_filtering(block.filtering, x))


def apply_bsa_block(block, x):
    """Applies a `BSABlock`."""
    filtered = apply_filtering(block.filtering, x)
    attended = apply_self_attention(block, x)
    return apply_feed_forward(block, block.alpha * filtered + (1 - block.alpha) * attended)


def apply_fea_block(block, x):
    """Applies an `FEABlock`."""
    period = block.period
    projected = pad_left(apply_linear(block.attention.query_key_value, x), period)
    query, key, value = np.split(projected, 3, axis=1)
    in_band = np.isin(np.arange(period // 2 + 1), range(*block.band))[:, None]
    spectra = [np.fft.rfft(signal, axis=0) * in_band for signal in (query, key, value)]
    band_limited = [np.fft.irfft(spectrum, period, axis=0)[-len(x) :] for spectrum in spectra]
    heads = split_heads(band_limited, block.attention.num_heads)
    time_outputs = compute_attention(heads, causal=True)

    correlation = np.fft.irfft(spectra[0] * spectra[1].conj(), period, axis=0).mean(axis=1)
    top_lags = np.argsort(-correlation)[: block.num_lags]
    lag_outputs = sum(
        weight * np.roll(value, -lag, axis=0)
        for weight, lag in zip(compute_softmax(correlation[top_lags]), top_lags, strict=True)
    )

    mixed = (1 - block.gamma) * lag_outputs[-len(x) :] + block.gamma * time_outputs
    update = apply_linear(block.attention.output_projection, mixed)
    return apply_feed_forward(block, add_and_normalize(block.attention_add_norm, x, update))


def apply_silu(x):
    """Applies the SiLU activation."""
    return x * expit(x)


def compute_elapsed_bucket(delta_buckets):
    """Returns the bucket of a sum of time deltas.

    Bucket 1 is unknown, and bucket 2 + n holds the whole seconds that have n binary digits.
    """
    if 1 in delta_buckets:
        return 1
    seconds = sum(3 * 2 ** int(bucket) // 16 for bucket in delta_buckets if bucket > 2)
    return 2 + min(seconds.bit_length(), 26)


def apply_hstu_block(block, x, max_length, delta_buckets):
    """Applies an `HSTUBlock`, one pair of positions at a time."""
    projected = apply_linear(block.input_projection, apply_layer_norm(block.input_norm, x))
    gate, value, query, key = np.split(apply_silu(projected), 4, axis=1)
    attended = np.zeros_like(x)
    for i, j in zip(*np.tril_indices(len(x)), strict=True):
        bias = read_weight(block.position_bias)[i - j]
        if delta_buckets is not None:
            bias += read_weight(block.time_bias)[compute_elapsed_bucket(delta_buckets[j : i + 1])]
        for head in np.split(np.arange(x.shape[1]), block.num_heads):
            weight = apply_silu(query[i, head] @ key[j, head] + bias) / max_length
            attended[i, head] += weight * value[j, head]
    gated = gate * apply_layer_norm(block.attended_norm, attended)
    return x + apply_linear(block.output_projection, gated)


def compute_hstu_states(model, x, delta_buckets=None):
    """Computes `HSTU`'s hidden states at every position."""
    if delta_buckets is not None:
        x = x + read_weight(model.gaps.tables[0].embeddings)[delta_buckets]

    def apply_block(block, hidden):
        return apply_hstu_block(block, hidden, model.max_length, delta_buckets)

    return apply_layer_norm(model.output_norm, apply_encoder(model.encoder, x, apply_block))


def apply_gru(layer, x, step_weights=None):
    """Returns the states of a `GRU`. With `step_weights`, it is an AUGRU."""
    state = np.zeros(x.shape[1])
    outputs = np.zeros_like(x)
    for step, inputs in enumerate(x):
        projected_inputs = apply_linear(layer.input_projection, inputs)
        input_update, input_reset, input_candidate = np.split(projected_inputs, 3)
        projected_state = apply_linear(layer.rnn.cell, state)
        state_update, state_reset, state_candidate = np.split(projected_state, 3)
        update_gate = expit(input_update + state_update)
        if step_weights is not None:
            update_gate *= step_weights[step]
        candidate = np.tanh(input_candidate + expit(input_reset + state_reset) * state_candidate)
        state = (1 - update_gate) * state + update_gate * candidate
        outputs[step] = state
    return outputs


def apply_recurrent_encoder(encoder, x):
    """Applies a `RecurrentEncoder`."""
    for gru in encoder.grus:
        x = apply_gru(gru, x)
    return apply_linear(encoder.dense, x)


BLOCK_FUNCTIONS = {
    "SASRec": apply_causal_block,
    "DuoRec": apply_causal_block,
    "BERT4Rec": apply_bidirectional_block,
    "FMLPRec": apply_fmlp_block,
    "BSARec": apply_bsa_block,
    "FEARec": apply_fea_block,
}


def encode_history(model, x):
    """Computes the hidden states of a next-item baseline, or of its click variant."""
    encoder_name = type(model).__name__.removesuffix("Click")
    if encoder_name == "GRU4Rec":
        return apply_recurrent_encoder(model.encoder, x)
    if encoder_name == "HSTU":
        return compute_hstu_states(model, x)
    return apply_encoder(model.encoder, x, BLOCK_FUNCTIONS[encoder_name])


def compute_next_item_logits(model, ids):
    """Computes a next-item baseline's logits of all items, for one history of item `ids`."""
    table = read_weight(model.items.tables[0].embeddings)
    x = table[ids[-model.max_length :]]
    if hasattr(model, "mask_token"):
        x = np.vstack([x, read_weight(model.mask_token)])
    return table @ encode_history(model, x)[-1]


def compute_din_hidden(model, x, candidate):
    """Computes the pre-activation hidden layer of DIN's activation unit for each behavior."""
    query = np.broadcast_to(candidate, x.shape)
    return apply_linear(model.attention.hidden, np.hstack([query, x, query - x, query * x]))


def compute_din_interest(model, x, candidate):
    """Computes `DIN`'s interest in one candidate."""
    unit = model.attention
    hidden = compute_din_hidden(model, x, candidate)
    std = np.sqrt(read_weight(unit.moving_variance))
    gate = expit((hidden - read_weight(unit.moving_mean)) / std)
    activated = gate * hidden + (1 - gate) * read_weight(unit.slope) * hidden
    return apply_linear(unit.output_layer, activated)[:, 0] @ x


def compute_dien_interest(model, x, candidate):
    """Computes `DIEN`'s interest in one candidate."""
    hidden = apply_gru(model.extraction, x)
    weights = compute_softmax(hidden @ (candidate @ read_weight(model.attention_kernel)))
    last_state = apply_gru(model.evolution, hidden, weights)[-1]
    return np.concatenate([last_state, x.sum(0), x.sum(0) * candidate])


def compute_bst_interest(model, x, candidate):
    """Computes `BST`'s interest in one candidate."""
    tokens = np.vstack([x, candidate])
    hidden = np.hstack([tokens, read_weight(model.position_embeddings)[-len(tokens) :]])
    for block in model.blocks:
        hidden = apply_self_attention(block, hidden, causal=False)
        hidden = apply_feed_forward(block, hidden, activation=lambda y: np.maximum(y, 0.01 * y))
    return hidden.mean(0)


def apply_fusion(layer, inputs):
    """Applies a `Fusion` layer."""
    if layer.mode == "concat":
        return apply_linear(layer.linear, np.hstack(inputs))
    if layer.mode == "sum":
        return sum(inputs)
    weights = compute_softmax(np.hstack([apply_mlp(layer.gate, array) for array in inputs]))
    return np.einsum("tn,ntd->td", weights, inputs)


def apply_diff_id_attention(block, id_stream, side_inputs, max_length):
    """Applies the id stream's attention of a `DIFFBlock`, with its residual connection."""
    num_heads = block.attention.num_heads
    projections = map(apply_linear, block.query_key_projections, [id_stream, *side_inputs])
    # For each input, the queries of all heads and then their keys.
    queries_and_keys = [np.split(projected, 2 * num_heads, axis=1) for projected in projections]
    values = np.split(apply_linear(block.value_projection, id_stream), num_heads, axis=1)
    heads = []
    for head, value in enumerate(values):
        scores = [
            parts[head] @ pad_left(parts[num_heads + head], max_length).T / np.sqrt(value.shape[1])
            for parts in queries_and_keys
        ]
        fused_scores = apply_fusion(block.fusion, scores)[:, -len(id_stream) :]
        heads.append(apply_attention_scores(fused_scores, value, causal=True))
    update = apply_linear(block.output_projection, np.hstack(heads))
    return add_and_normalize(block.id_attention_add_norm, id_stream, update)


def compute_diff_interest(model, x, candidate):
    """Computes `DIFF`'s interest in one candidate."""
    id_stream, *attributes = np.split(x, len(model.items.sizes), axis=1)
    id_stream = apply_layer_norm(model.norm, id_stream)
    positions = read_weight(model.position_embeddings)[-len(x) :]
    fused_stream = apply_fusion(model.fusion, [id_stream, *attributes, positions])
    for block in model.blocks:
        fused_stream, id_stream, *filtered_attributes = map(
            apply_filtering, block.filters, [fused_stream, id_stream, *attributes]
        )
        side_inputs = [*filtered_attributes, positions]
        id_stream = apply_diff_id_attention(block, id_stream, side_inputs, model.max_length)
        id_stream = apply_feed_forward(block, id_stream)
        fused_stream = apply_causal_block(block, fused_stream)
    user_embedding = (model.alpha * id_stream + (1 - model.alpha) * fused_stream)[-1]
    return np.concatenate([user_embedding, user_embedding * candidate[: len(user_embedding)]])


def compute_pooled_interest(model, x, candidate):
    """Computes the sum of an encoder's hidden states, which ignores the candidate."""
    return encode_history(model, x).sum(0)


INTEREST_FUNCTIONS = {
    "SumPooling": lambda model, x, candidate: x.sum(0),
    "DIN": compute_din_interest,
    "DIEN": compute_dien_interest,
    "BST": compute_bst_interest,
    "DIFF": compute_diff_interest,
}


def compute_click_logit(model, history_ids, candidate_ids):
    """Computes a click baseline's logit of one candidate."""
    x = embed_fields(model.items, history_ids[-model.max_length :])
    candidate = embed_fields(model.items, candidate_ids)
    compute_interest = INTEREST_FUNCTIONS.get(type(model).__name__, compute_pooled_interest)
    interest = compute_interest(model, x, candidate)
    return apply_mlp(model.head, np.concatenate([interest, candidate]))[0]
