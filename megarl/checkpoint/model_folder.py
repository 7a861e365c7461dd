"""A model on disk, in Hugging Face or Megatron format, with its config and tokenizer. Imports no torch."""

import shutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megarl.checkpoint.adapter_folder import ADAPTER_CONFIG, ADAPTER_FILE, AdapterFolder, base_of, open_adapter
from megarl.checkpoint.hf_config_file import has_plain_config, plain_config, with_dtype
from megarl.checkpoint.hf_index import INDEX, SINGLE_FILE, listed_files, locate_tensors, weight_files
from megarl.checkpoint.manifest import MANIFEST, read_manifest, verify_contents
from megarl.checkpoint.tokenizer import name_plain_class, names_wrong_class, read_tokenizer
from megarl.core.errors import UserError, missing_path
from megarl.core.files import fingerprint, read_json_object, user_path, write_json
from megarl.models.architecture import Architecture
from megarl.models.families import read_architecture

CRITIC = "critic"  # The subfolder of a checkpoint that holds the critic.
BASE_MODEL = "base model"  # Among a LoRA checkpoint's inputs, the fingerprint of the model that it needs.

# The files besides config.json that are copied and downloaded with the weights. Python files never are.
_TOKENIZER_FILES = (
    "tokenizer*.json", "tokenizer.model", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json",
    "chat_template.*", "additional_chat_templates/*.jinja",
)  # fmt: skip
_AUXILIARY_FILES = (
    *_TOKENIZER_FILES, "generation_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
    "processor_config.json",
)  # fmt: skip


@dataclass(frozen=True)
class ModelFolder:
    """A folder that holds a model, as `open_model` returns it."""

    path: Path
    architecture: Architecture
    is_megatron: bool
    has_plain_config: bool = True  # False for FP8 weights, and for a `model_type` that only its own code defines.
    adapter: AdapterFolder | None = None  # With one, `path` is the base model, and this is the two together.
    hub_name: str | None = field(default=None, compare=False)  # Set if `path` is a download.

    @property
    def base(self) -> "ModelFolder":
        """The model without its adapters."""
        return replace(self, adapter=None)

    @property
    def name(self) -> str:
        """What opens the base model again, from any working directory."""
        return self.hub_name or str(self.path)

    @property
    def tokenizer_path(self) -> Path:
        """The folder with the tokenizer. An adapter's own comes first, since it may have another chat template."""
        return self.adapter.path if self.adapter and _has_tokenizer(self.adapter.path) else self.path

    @property
    def is_servable(self) -> bool:
        """Whether an engine can load the folder as it is. If not, it needs a conversion or a weight sync."""
        return not self.is_megatron and self.has_plain_config and not self.adapter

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
        return fingerprint([*files, *(self.adapter.files if self.adapter else ())], sample_bytes=1 << 18)

    def load_tokenizer(self) -> Any:
        """Return the model's tokenizer, as a transformers tokenizer."""
        self.check_tokenizer()
        return read_tokenizer(self.tokenizer_path)

    def check_tokenizer(self) -> None:
        """Raise UserError if the folder has no tokenizer files."""
        if not _has_tokenizer(self.tokenizer_path):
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

    def copy_tokenizer(self, destination: Path) -> None:
        """Copy everything but the weights and config.json."""
        self._copy_auxiliary_files(destination)
        if names_wrong_class(self.tokenizer_path):
            name_plain_class(self.tokenizer_path, destination)

    def copy_config_and_tokenizer(self, destination: Path, dtype: str | None) -> None:
        """Copy everything but the weights, as `plain_config` changes it, and set `dtype` unless it is None."""
        self.copy_tokenizer(destination)
        config = read_json_object(self.path / "config.json")
        wanted = plain_config(with_dtype(config, dtype) if dtype else config)
        if wanted == config:
            shutil.copyfile(self.path / "config.json", destination / "config.json")
        else:
            write_json(destination / "config.json", wanted)

    def tokenizer_folder(self, scratch: Path) -> Path:
        """Return a folder from which transformers loads tokenizer.json unchanged, making it at `scratch` if needed."""
        if not (self.tokenizer_path / "tokenizer.json").exists():
            return self.tokenizer_path
        scratch.mkdir()
        self._copy_auxiliary_files(scratch)  # Without config.json, whose model type can override the tokenizer class.
        name_plain_class(self.tokenizer_path, scratch)
        return scratch

    def _copy_auxiliary_files(self, destination: Path) -> None:
        for pattern in _AUXILIARY_FILES:
            source = self.tokenizer_path if pattern in _TOKENIZER_FILES else self.path
            for path in source.glob(pattern):
                target = destination / path.relative_to(source)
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
    `needs_tokenizer`, a model that has none is refused before its weights are downloaded. A folder of adapters is
    opened together with the base model that it names.
    """
    path, is_remote = _locate(str(name), setting), not user_path(name).exists()
    if is_remote and _holds_adapters(path):  # The repository may have the merged weights too, which then count.
        path = _download(str(name), setting, [ADAPTER_FILE, INDEX, SINGLE_FILE, *_TOKENIZER_FILES], quiet=True)
    if not _holds_adapters(path):
        return open_without_base(name, setting, check, verify, needs_tokenizer, path)
    is_megatron = (path / MANIFEST).exists()
    run = read_manifest(path) if is_megatron else None
    base_name, place = base_of(path), _base_setting(setting, path)
    base = open_without_base(base_name, place, check, verify, needs_tokenizer and not _has_tokenizer(path))
    if _holds_adapters(base.path) or (run and run["inputs"][BASE_MODEL] != base.fingerprint()):
        raise UserError(f"{place}: {base_name} is not the model that the adapters were trained on. Name that one.")
    if is_megatron and verify:
        verify_contents(path)
    return replace(base, adapter=open_adapter(path, base.architecture, is_megatron))


def open_without_base(
    name: str | Path,
    setting: str,
    check: Callable[[Architecture], object] | None = None,
    verify: bool = True,
    needs_tokenizer: bool = False,
    located: Path | None = None,
) -> ModelFolder:
    """Open a model like `open_model`, but take a LoRA run's checkpoint for what it holds itself, as resuming does."""
    path, is_remote = located or _locate(str(name), setting), not user_path(name).exists()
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
    hub_name = str(name) if is_remote else None
    return ModelFolder(path.resolve(), architecture, is_megatron, has_plain_config(config), hub_name=hub_name)


def open_architecture(name: str, setting: str) -> Architecture:
    """Return a model's architecture from its config.json alone. `name` is a model, or the path of that file."""
    if _holds_adapters(path := _locate(name, setting)) and not (path / "config.json").exists():
        setting = _base_setting(setting, path)
        path = _locate(base_of(path), setting)
    if not (path := path if path.is_file() else path / "config.json").exists():
        raise missing_path(setting, path)
    return read_architecture(read_json_object(path), f"{setting}: {path}")


def open_without_weights(name: str, setting: str) -> ModelFolder:
    """Find or download a model's config and tokenizer, and neither fetch nor check its weights."""
    architecture, path = open_architecture(name, setting), user_path(name)
    if not path.exists():
        path = _download(name, setting, ["config.json", ADAPTER_CONFIG, *_AUXILIARY_FILES], quiet=True)
    if _holds_adapters(path) and not _has_tokenizer(path):
        return open_without_weights(base_of(path), _base_setting(setting, path))
    return ModelFolder(path, architecture, is_megatron=False)


def _locate(name: str, setting: str) -> Path:
    """Return a model's folder. Of a Hugging Face name, only the config is downloaded."""
    path = user_path(name)
    if not path.exists() and _could_be_hub_name(name):
        path = _download(name, setting, ["config.json", ADAPTER_CONFIG], quiet=True)
    if not path.exists():
        raise missing_path(setting, path)
    return path


def _holds_adapters(path: Path) -> bool:
    return (path / ADAPTER_CONFIG).exists() and not any((path / name).exists() for name in (INDEX, SINGLE_FILE))


def _base_setting(setting: str, adapters: Path) -> str:
    return f"{setting}: base_model_name_or_path in {adapters / ADAPTER_CONFIG}"


def _has_tokenizer(path: Path) -> bool:
    return any((path / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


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
