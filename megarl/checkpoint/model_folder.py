"""A model on disk, in Hugging Face or Megatron format, with its config and tokenizer. Imports no torch."""

import shutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.checkpoint.hf_config_file import has_plain_config, plain_config, with_dtype
from megarl.checkpoint.hf_index import INDEX, SINGLE_FILE, listed_files, locate_tensors, weight_files
from megarl.checkpoint.manifest import MANIFEST, read_manifest, verify_contents
from megarl.checkpoint.tokenizer import name_plain_class, names_wrong_class, read_tokenizer
from megarl.core.errors import UserError, missing_path
from megarl.core.files import fingerprint, read_json_object, user_path, write_json
from megarl.models.architecture import Architecture
from megarl.models.families import read_architecture

CRITIC = "critic"  # The subfolder of a checkpoint that holds the critic.

# The files besides config.json that are copied and downloaded with the weights. Python files never are.
_AUXILIARY_FILES = (
    "generation_config.json", "tokenizer*.json", "tokenizer.model", "vocab.json", "merges.txt",
    "special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*.jinja",
    "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json",
)  # fmt: skip


@dataclass(frozen=True)
class ModelFolder:
    """A folder that holds a model, as `open_model` returns it."""

    path: Path
    architecture: Architecture
    is_megatron: bool
    has_plain_config: bool = True  # False for FP8 weights, and for a `model_type` that only its own code defines.

    @property
    def is_servable(self) -> bool:
        """Whether an engine can load the folder as it is. If not, it needs a conversion or a weight sync."""
        return not self.is_megatron and self.has_plain_config

    def critic(self) -> "ModelFolder":
        """Return the critic inside this checkpoint."""
        return ModelFolder(self.path / CRITIC, self.architecture.as_critic(), is_megatron=True)

    def without_weights(self, path: Path) -> "ModelFolder":
        """Return the model for a folder at `path` that holds only a copy of its config and tokenizer.

        An engine treats it like a Megatron checkpoint: it loads no weights, and waits for weight sync.
        """
        return ModelFolder(path.resolve(), self.architecture, is_megatron=True)

    def fingerprint(self) -> str:
        """Return a hash of samples of the weight files, which identifies the model even after it has been moved."""
        files = sorted(self.path.glob("*.distcp")) if self.is_megatron else weight_files(self.path)
        return fingerprint(files, sample_bytes=1 << 18)

    def load_tokenizer(self) -> Any:
        """Return the model's tokenizer, as a transformers tokenizer."""
        self.check_tokenizer()
        return read_tokenizer(self.path)

    def check_tokenizer(self) -> None:
        """Raise UserError if the folder has no tokenizer files."""
        if not any((self.path / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise UserError(f"{self.path} has no tokenizer.json. Save the model's tokenizer there.")

    def stop_ids(self, tokenizer: Any) -> tuple[int, ...]:
        """Return every end-of-sequence id that the model's files name. Chat models have more than one."""
        paths = [self.path / "config.json", self.path / "generation_config.json"]
        configs = [read_json_object(path) for path in paths if path.exists()]
        values = [each.get("eos_token_id") for config in configs for each in (config, config.get("text_config") or {})]
        ids = {
            i for value in [*values, tokenizer.eos_token_id] for i in (value if isinstance(value, list) else [value])
        }
        return tuple(sorted(i for i in ids if i is not None))

    def copy_config_and_tokenizer(self, destination: Path, dtype: str | None) -> None:
        """Copy everything but the weights, as `plain_config` changes it, and set `dtype` unless it is None."""
        self._copy_auxiliary_files(destination)
        if names_wrong_class(self.path):
            name_plain_class(self.path, destination)
        config = read_json_object(self.path / "config.json")
        wanted = plain_config(with_dtype(config, dtype) if dtype else config)
        if wanted == config:
            shutil.copyfile(self.path / "config.json", destination / "config.json")
        else:
            write_json(destination / "config.json", wanted)

    def tokenizer_folder(self, scratch: Path) -> Path:
        """Return a folder from which transformers loads tokenizer.json unchanged, making it at `scratch` if needed."""
        if not (self.path / "tokenizer.json").exists():
            return self.path
        scratch.mkdir()
        self._copy_auxiliary_files(scratch)  # Without config.json, whose model type can override the tokenizer class.
        name_plain_class(self.path, scratch)
        return scratch

    def _copy_auxiliary_files(self, destination: Path) -> None:
        for pattern in _AUXILIARY_FILES:
            for path in self.path.glob(pattern):
                target = destination / path.relative_to(self.path)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)


def open_model(
    name: str | Path,
    setting: str,
    check: Callable[[Architecture], object] | None = None,
    verify: bool = True,
    needs_tokenizer: bool = False,
) -> ModelFolder:
    """Open and check a local model folder, or download the Hugging Face model of that name.

    `setting` is the config key or argument that error messages name. `check` can reject the architecture before any
    weights are downloaded or read. With `verify`, the checksums of a Megatron-format folder are verified. With
    `needs_tokenizer`, a model that has none is refused before its weights are downloaded.
    """
    path = user_path(name)
    is_remote = not path.exists() and _could_be_hub_name(str(name))
    if is_remote:
        path = _download(str(name), setting, ["config.json"], quiet=True)
    if not path.exists():
        raise missing_path(setting, path)
    is_megatron = (path / MANIFEST).exists()
    if is_megatron:
        read_manifest(path)
    if not (path / "config.json").exists():
        inside = [*path.glob("hf/config.json"), *sorted(path.glob("**/step-*/config.json"), reverse=True)]
        hint = f" Did you mean {inside[0].parent}?" if inside else ""
        raise UserError(f"{setting}: {name} is not a model folder: it has no config.json.{hint}")
    config = read_json_object(path / "config.json")
    architecture = read_architecture(config, f"{setting}: {name}/config.json")
    if check:
        check(architecture)
    if is_remote:
        path = _download(str(name), setting, [INDEX, *_AUXILIARY_FILES], quiet=True)
        if needs_tokenizer:
            ModelFolder(path, architecture, is_megatron).check_tokenizer()
        # A repository may have the same weights twice, and only the index says what its shards are called.
        shards = listed_files(path) if (path / INDEX).exists() else [SINGLE_FILE]
        path = _download(str(name), setting, shards, quiet=any(path.glob("*.safetensors")))
    if not is_megatron:
        if (path / ".metadata").exists():
            raise UserError(f"{setting}: {path / MANIFEST} is missing, so the checkpoint is incomplete.")
        locate_tensors(path, architecture)
    elif verify:
        verify_contents(path)
    return ModelFolder(path.resolve(), architecture, is_megatron, has_plain_config(config))


def open_architecture(name: str, setting: str) -> Architecture:
    """Return a model's architecture from its config.json alone. `name` is a model, or the path of that file."""
    path = user_path(name)
    if not path.exists() and _could_be_hub_name(name):
        path = _download(name, setting, ["config.json"], quiet=True)
    if not (path := path if path.is_file() else path / "config.json").exists():
        raise missing_path(setting, path)
    return read_architecture(read_json_object(path), f"{setting}: {path}")


def open_without_weights(name: str, setting: str) -> ModelFolder:
    """Find or download a model's config and tokenizer, and neither fetch nor check its weights."""
    architecture, path = open_architecture(name, setting), user_path(name)
    path = path if path.exists() else _download(name, setting, ["config.json", *_AUXILIARY_FILES], quiet=True)
    return ModelFolder(path, architecture, is_megatron=False)


def _could_be_hub_name(name: str) -> bool:
    return name.count("/") <= 1 and not name.startswith((".", "/", "~"))


def _download(name: str, setting: str, patterns: list[str], quiet: bool) -> Path:
    import httpx
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars() if quiet else nullcontext():
            return Path(snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError, httpx.HTTPError) as error:
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise UserError(
            f"{missing_path(setting, name)} Downloading it from Hugging Face failed too: {reason}"
        ) from error
