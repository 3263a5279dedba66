"""The executor of the step Pusher, which writes TF Serving's directory layout."""

from typing import Any

from tfx.components.pusher import executor
from tfx.proto import pusher_pb2
from tfx.types import Artifact
from tfx.utils import io_utils, proto_utils

from tfreq.serving import saved_model
from tfreq.utils import storage

type Artifacts = dict[str, list[Artifact]]


class VersionedPushExecutor(executor.Executor):
    """Pushes versions 1, 2, 3 and so on, each atomically, and none twice in a row."""

    def Do(
        self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]
    ) -> None:
        """Copies a blessed model into TF Serving's model directory, as the next version number.

        No version is added if the newest one has the same variables, or if the model is not
        blessed.
        """
        (pushed,) = output_dict["pushed_model"]
        if not self.CheckBlessing(input_dict):
            self._MarkNotPushed(pushed)
            return
        destination = pusher_pb2.PushDestination()
        proto_utils.json_to_proto(exec_properties["push_destination"], destination)
        base = destination.filesystem.base_directory
        source = self.GetModelPath(input_dict)
        io_utils.copy_dir(source, pushed.uri)
        version = saved_model.get_next_version(base) - 1
        if _read_checksums(storage.join(base, str(version))) != _read_checksums(source):
            version += 1
            with saved_model.publish_version(storage.join(base, str(version))) as local_path:
                io_utils.copy_dir(source, str(local_path))
        self._MarkPushed(pushed, storage.join(base, str(version)), str(version))


def _read_checksums(directory: str) -> bytes | None:
    """Reads the checksums of a SavedModel's weights and ids, or None if there is no model."""
    path = storage.join(directory, "variables", "variables.index")
    return storage.read_bytes(path) if storage.exists(path) else None
