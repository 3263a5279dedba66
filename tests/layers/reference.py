"""The papers' equations in NumPy float64, for one sequence `x` `[L, D]` without padding.

Each function reads only the weights and the settings of the layer that it is given.
"""

import math

import numpy as np


def read_weight(variable):
    """Returns the value of a Keras variable in float64."""
    return variable.numpy().astype("float64")


def compute_softmax(x, axis=-1):
    """Computes the softmax along `axis`, which may be empty."""
    weights = np.exp(x - x.max(axis=axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis=axis, keepdims=True)


def apply_linear(layer, x):
    """Applies a `Linear` layer."""
    return x @ read_weight(layer.kernel) + read_weight(layer.bias)


def apply_mlp(layer, x):
    """Applies an `MLP`."""
    for hidden_layer in layer.linears[:-1]:
        x = np.maximum(apply_linear(hidden_layer, x), 0)
    return apply_linear(layer.linears[-1], x)


def apply_layer_norm(layer, x):
    """Applies a `LayerNorm`."""
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + layer.epsilon)
    return x * read_weight(layer.gamma) + read_weight(layer.beta)


def add_and_normalize(layer, x, update):
    """Applies an `AddAndNorm`."""
    return apply_layer_norm(layer.norm, x + update)


def pad_left(x, length):
    """Prepends zeros to `x` until it has `length` rows."""
    return np.concatenate([np.zeros((length - len(x), *x.shape[1:])), x])


def split_heads(tensors, num_heads):
    """Returns, for each head, a tuple with its channels of each of `tensors`."""
    return zip(*(np.split(tensor, num_heads, axis=1) for tensor in tensors), strict=True)


def project_heads(layer, x):
    """Returns the query, key and value of each head of an attention layer."""
    return split_heads(np.split(apply_linear(layer.query_key_value, x), 3, axis=1), layer.num_heads)


def apply_efficient_attention(layer, x):
    """Applies an `EfficientAttention`."""
    heads = [
        compute_softmax(query, axis=1) @ (compute_softmax(key, axis=0).T @ value)
        for query, key, value in project_heads(layer, x)
    ]
    return apply_linear(layer.output_projection, np.hstack(heads))


def apply_hybrid_filter(layer, x):
    """Applies a `LearnableHybridFilter` or a `WindowHybridFilter`."""
    spectrum = np.fft.rfft(pad_left(x, layer.period), axis=0)
    if getattr(layer, "learn_window", False):
        low, high = np.array(layer.window) + 10 * read_weight(layer.edge_offsets)
        bin_centers = np.arange(len(spectrum))[:, None] + 0.5
        spectrum /= (1 + np.exp(4 * (low - bin_centers))) * (1 + np.exp(4 * (bin_centers - high)))
    elif hasattr(layer, "window"):
        spectrum[: layer.window[0]] = 0
        spectrum[layer.window[1] :] = 0
    else:
        real, imaginary = np.split(read_weight(layer.kernel), 2, axis=1)
        spectrum *= (real + 1j * imaginary).T
    filtered = np.fft.irfft(spectrum, layer.period, axis=0)[layer.period - len(x) :]
    if not layer.use_residual:
        return filtered
    return filtered + read_weight(layer.sqrt_alpha) ** 2 * (x - filtered)


def apply_hytif_block(block, x):
    """Applies a `HyTiFBlock`."""

    def apply_branch(branch, use_filter):
        hidden = x
        if block.use_attention:
            attended = apply_efficient_attention(branch.attention, hidden)
            hidden = add_and_normalize(branch.attention_add_norm, hidden, attended)
        if use_filter:
            filtered = apply_hybrid_filter(branch.hybrid_filter, hidden)
            hidden = add_and_normalize(branch.filter_add_norm, hidden, filtered)
        return hidden

    mixed = block.gamma * apply_branch(block.learnable_branch, block.use_learnable_filter)
    mixed += (1 - block.gamma) * apply_branch(block.window_branch, block.use_window_filter)
    return apply_feed_forward(block, mixed)


def apply_gelu(x):
    """Applies the exact GELU."""
    return x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2


def apply_feed_forward(block, x, activation=apply_gelu):
    """Applies the feed-forward network of a `Block`, with its residual connection."""
    hidden = activation(apply_linear(block.feed_forward_hidden, x))
    update = apply_linear(block.feed_forward_output, hidden)
    return add_and_normalize(block.feed_forward_add_norm, x, update)


def apply_encoder(encoder, x, apply_block):
    """Applies a `SequenceEncoder` whose blocks `apply_block` computes, without skip connection."""
    positions = read_weight(encoder.position_embedding.embeddings)[: len(x)][::-1]
    x = apply_layer_norm(encoder.norm, x + positions)
    for block in encoder.blocks:
        x = apply_block(block, x)
    return x


def compute_hytifrec_logits(model, ids):
    """Computes `HyTiFRec`'s logits of all items, for one history of item `ids`."""
    table = read_weight(model.items.tables[0].embeddings)
    ids = list(ids)[-model.max_length :] or [0]
    user_embedding = apply_encoder(model.encoder, table[ids], apply_hytif_block)[-1]
    if model.encoder.skip_connection:
        weights = read_weight(model.encoder.skip_connection.position_weights)
        user_embedding += weights[: len(ids), 0] @ table[ids[::-1]]
    return table @ user_embedding


def apply_revin(layer, x):
    """Returns the sequence normalized by a `RevIN`, and the function that inverts it."""
    mean = x.mean(0)
    std = np.sqrt(x.var(0) + layer.epsilon)
    gamma = read_weight(layer.gamma)
    beta = read_weight(layer.beta)
    return gamma * (x - mean) / std + beta, lambda y: (y - beta) / gamma * std + mean


def apply_complex_dense(layer, z, use_relu):
    """Applies a `ComplexDense` to the complex array `z`."""
    kernel = read_weight(layer.real_kernel) + 1j * read_weight(layer.imaginary_kernel)
    real_bias, imaginary_bias = np.split(read_weight(layer.bias), 2)
    z = z @ kernel + real_bias + 1j * imaginary_bias
    return np.maximum(z.real, 0) + 1j * np.maximum(z.imag, 0) if use_relu else z


def apply_patching_transformer(layer, x):
    """Applies a `PatchingTransformer`."""
    num_patches = math.ceil(len(x) / layer.patch_size)
    patches = pad_left(x, num_patches * layer.patch_size)
    patches = patches.reshape(num_patches, layer.patch_size * x.shape[1])
    positions = read_weight(layer.position_embeddings)[layer.num_patches - num_patches :]
    hidden = apply_linear(layer.patch_projection, patches) + positions

    block = layer.encoder
    heads = [
        compute_softmax(query @ key.T / math.sqrt(key.shape[1])) @ value
        for query, key, value in project_heads(block, hidden)
    ]
    attended = apply_linear(block.output_projection, np.hstack(heads))
    hidden = add_and_normalize(block.attention_add_norm, hidden, attended)
    update = apply_mlp(block.feed_forward, hidden)
    hidden = add_and_normalize(block.feed_forward_add_norm, hidden, update)
    return apply_mlp(layer.interest_mlp, pad_left(hidden, layer.num_patches).T).T


def apply_spectral_filter(layer, x, target):
    """Applies a `TargetAwareSpectralFilter`."""
    x = pad_left(x, layer.period)
    bin_weights = compute_softmax(np.abs(np.fft.rfft(x @ target / math.sqrt(len(target)))))
    spectrum = np.fft.rfft(x.T, norm="ortho")
    if layer.use_target:
        spectrum *= bin_weights if layer.boost is None else 1 + layer.boost * bin_weights
    else:
        real, imaginary = np.split(read_weight(layer.fixed_filter), 2, axis=1)
        spectrum *= real + 1j * imaginary
    for dense in layer.complex_mlp:
        spectrum = apply_complex_dense(dense, spectrum, use_relu=dense is not layer.complex_mlp[-1])
    interests = np.fft.irfft(spectrum, layer.num_interests, norm="ortho").T
    if not layer.use_gate:
        return interests
    return interests / (1 + np.exp(-apply_mlp(layer.gate, bin_weights)))


def apply_top_k_attention(layer, x, target):
    """Applies a `TopKTargetAttention`."""
    scores = x @ target / math.sqrt(len(target))
    top_positions = np.argsort(-scores)[: layer.k]
    return compute_softmax(scores[top_positions]) @ x[top_positions]


def apply_fedin_interest(layer, x, target):
    """Applies a `FEDINInterest`."""
    normalized, denormalize = apply_revin(layer.revin, np.vstack([x, target]))
    history = normalized[:-1]
    query = normalized[-1]
    interests = 0
    if layer.use_time_branch:
        weights = compute_softmax(history @ query / math.sqrt(len(query)))
        interests += apply_patching_transformer(layer.time_branch, weights[:, None] * history)
    if layer.use_frequency_branch:
        interests += apply_spectral_filter(layer.frequency_branch, history, query)
    return apply_top_k_attention(layer.top_k_attention, denormalize(interests), target)


def embed_fields(layer, ids):
    """Concatenates the embeddings of `ids` `[..., F]` from a `FieldEmbedding`'s tables."""
    tables = [read_weight(table.embeddings) for table in layer.tables]
    return np.hstack([table[ids[..., field]] for field, table in enumerate(tables)])


def compute_fedin_logit(model, history, candidate, context):
    """Computes `FEDIN`'s click logit of one candidate."""
    x = embed_fields(model.items, history[-model.max_length :])
    target = embed_fields(model.items, candidate)
    interest = apply_fedin_interest(model.interests, x, target)
    features = [interest, interest * target, target, embed_fields(model.context, context)]
    return apply_mlp(model.head, np.hstack(features))[0]
