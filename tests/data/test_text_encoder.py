"""Every file of a text encoder is downloaded, and counts in its fingerprint."""

import hashlib
import json
import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest

from tfreq import TfreqError
from tfreq.data.readers.values.text_encoder import TextEncoder

TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"},
}


def write_encoder(directory, embeddings, data_location=None):
    """Writes an encoder that looks up `embeddings`, with any external data at `data_location`."""
    helper = onnx.helper
    graph = helper.make_graph(
        nodes=[helper.make_node("Gather", ["embeddings", "input_ids"], ["output"])],
        name="encoder",
        inputs=[helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, [None, None])],
        outputs=[helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, None)],
        initializer=[onnx.numpy_helper.from_array(np.float32(embeddings), "embeddings")],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    (directory / "onnx").mkdir(parents=True)
    (directory / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    onnx.save(
        model,
        directory / "onnx/model.onnx",
        save_as_external_data=bool(data_location),
        location=data_location,
        size_threshold=0,
    )
    return str(directory)


@pytest.mark.parametrize("data_location", ["model.onnx_data", "w" * 200])
def test_encoders_that_differ_in_external_data_get_their_own_vectors(data_location, tmp_path):
    for index, embeddings in enumerate([np.eye(2), np.eye(2)[::-1]]):
        encoder = TextEncoder(write_encoder(tmp_path / str(index), embeddings, data_location))
        np.testing.assert_array_equal(encoder.encode(["a", "b"]), embeddings)
    (tmp_path / "0/onnx" / data_location).unlink()
    with pytest.raises(TfreqError, match=f"Cannot get {data_location}"):
        TextEncoder(str(tmp_path / "0"))


def test_single_file_encoder_keeps_its_stored_fingerprint(tmp_path):
    write_encoder(tmp_path, np.eye(2))
    (tmp_path / "onnx/model_quantized.onnx_data").write_text("unused")
    content = b"".join(
        (tmp_path / name).read_bytes() for name in ("tokenizer.json", "onnx/model.onnx")
    )
    assert TextEncoder(str(tmp_path)).fingerprint == hashlib.sha256(content).hexdigest()[:24]


def test_external_data_is_downloaded_from_the_same_revision(tmp_path, monkeypatch):
    write_encoder(tmp_path / "hub", np.eye(2), "model.onnx_data")
    revisions = {}

    def download_file(model, filename, revision=None, local_files_only=False):
        """Copies `filename` into a directory with the layout of the Hub's cache."""
        revisions[filename] = revision
        # The Hub's cache links each file of a snapshot to a blob.
        link = tmp_path / "snapshots/abc" / filename
        link.parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "blobs").mkdir(exist_ok=True)
        link.symlink_to(shutil.copy(tmp_path / "hub" / filename, tmp_path / "blobs"))
        return str(link)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    np.testing.assert_array_equal(TextEncoder("owner/model").encode(["a", "b"]), np.eye(2))
    assert revisions["onnx/model.onnx_data"] == "abc"
