"""Helpers that corrupt a checkpoint, or rewrite it in format version 1."""

import json
import os

from megarl.checkpoint.megatron_files import read_metadata
from megarl.launch.preflight import prepare_job
from megarl.launch.resume import with_resume


def as_version_1(run):
    """Rewrite a checkpoint as version 1, which differs only in these keys and hidden files."""
    for path in run.glob("checkpoints/*/megarl.json"):
        content = json.loads(path.read_text())
        state = {key: value for key, value in content["run"].items() if key != "metrics"}
        state["inputs"] = {key: value for key, value in state["inputs"].items() if "=" not in key}
        if config := state.get("config"):  # With the keys and the defaults of that release.
            config["train"]["head_chunk"], config["fp8"]["format"] = 512, "e4m3"
            del config["checkpoint"]["rollback"], config["cluster"]["site_checks"]
        path.write_text(
            json.dumps({"format_version": 1, "written_by": "0.1.0", "run": state, "files": content["files"]})
        )
    (run / ".hf-step").unlink(missing_ok=True)
    for path in [*run.glob(".model-files/*"), *run.glob(".model-files")]:
        path.rmdir() if path.is_dir() else path.unlink()
    return run


def flip_bit(path, at=None):
    """Corrupt a file as a disk does, keeping its size and modification time."""
    data, status = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def flip_tensor_bit(folder, key_prefix="embedding."):
    """Corrupt the values of the largest stored tensor whose key has this prefix."""
    places = [place for index, place in read_metadata(folder)[1].items() if index.fqn.startswith(key_prefix)]
    place = max(places, key=lambda place: place.length)
    flip_bit(folder / place.relative_path, place.offset + place.length // 2)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def prepare_resume(config, ranks=1):
    """Return the job as a launcher prepares it, and the launcher's messages."""
    notices = []
    job = with_resume(prepare_job(config, ranks=ranks), notices.append)
    return job, "\n".join(notice.text for notice in notices)
