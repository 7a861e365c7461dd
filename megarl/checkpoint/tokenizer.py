"""Loading a model's tokenizer exactly as its tokenizer.json defines it. Imports no torch.

transformers rebuilds a tokenizer from the class that the folder names, and keeps only the file's vocabulary. Many
byte-level models name `LlamaTokenizerFast`, which then drops every space.
"""

import functools
import inspect
from pathlib import Path
from typing import Any

from megarl.core.errors import UserError
from megarl.core.files import read_json_object, write_json
from megarl.platform.imports import import_transformers

_PLAIN_CLASS = "PreTrainedTokenizerFast"  # It follows tokenizer.json, in transformers 4 and 5 alike.
_SENTENCE = "The sum of 12 and 30 is 42."
_VARIED_TEXT = f"{_SENTENCE}\n\n    It's 1234567.5 café, 四十二."


def read_tokenizer(folder: Path) -> Any:
    """Load the folder's tokenizer, and refuse one that changes a plain sentence."""
    transformers = import_transformers()
    loader = transformers.TokenizersBackend if (folder / "tokenizer.json").exists() else transformers.AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
        decoded = tokenizer.decode(tokenizer.encode(_SENTENCE, add_special_tokens=False))
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise UserError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
    if decoded.strip() != _SENTENCE:  # Some tokenizers put a space before every text.
        raise UserError(
            f"The tokenizer in {folder} cannot round-trip a sentence: it turns {_SENTENCE!r} into {decoded!r}. "
            "Replace its tokenizer.json with the one that the model was trained with."
        )
    for role, token in _class_default_tokens(read_tokenizer_config(folder)).items():
        if getattr(tokenizer, role) is None and token in tokenizer.get_vocab():
            setattr(tokenizer, role, token)
    return tokenizer


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """Return the folder's tokenizer_config.json, or an empty dict if it has none."""
    path = folder / "tokenizer_config.json"
    return read_json_object(path) if path.exists() else {}


def name_plain_class(source: Path, destination: Path) -> None:
    """Write a tokenizer_config.json with which transformers follows the source's tokenizer.json."""
    config, tokenizer = read_tokenizer_config(source), read_tokenizer(source)
    tokens = {role: getattr(tokenizer, role) for role in _class_default_tokens(config)}
    write_json(destination / "tokenizer_config.json", config | tokens | {"tokenizer_class": _PLAIN_CLASS})


def names_wrong_class(folder: Path) -> bool:
    """Return whether the class that the folder names encodes or decodes differently from its tokenizer.json."""
    named = read_tokenizer_config(folder).get("tokenizer_class")
    if not (folder / "tokenizer.json").exists() or named in (_PLAIN_CLASS, "TokenizersBackend"):
        return False
    return _class_disagrees(folder, named)


def _class_default_tokens(config: dict[str, Any]) -> dict[str, str]:
    """Return the named class's default BOS and EOS where the config has none. Chat templates write them."""
    transformers = import_transformers()
    missing = [role for role in ("bos_token", "eos_token") if role not in config]
    named = getattr(transformers, str(config.get("tokenizer_class")).removesuffix("Fast"), None) if missing else None
    parameters = inspect.signature(named.__init__).parameters if named else {}
    defaults = {role: parameters[role].default for role in missing if role in parameters}
    return {role: token for role, token in defaults.items() if isinstance(token, str)}


@functools.cache  # Every checkpoint copies the same folder.
def _class_disagrees(folder: Path, _named: str | None) -> bool:
    """Compare the named class with tokenizer.json on a varied text. `_named` is only part of the cache key."""
    try:
        expected = read_tokenizer(folder)
    except UserError:  # Converting weights needs no tokenizer, so a faulty one is copied as it is.
        return False
    ids = expected.encode(_VARIED_TEXT, add_special_tokens=False)
    try:
        built = import_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # The class needs the folder's own code, which is not copied, or cannot read this vocabulary.
        return True
    return bool(
        built.encode(_VARIED_TEXT, add_special_tokens=False) != ids or built.decode(ids) != expected.decode(ids)
    )
