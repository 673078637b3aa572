"""What hp does for the models, caches and trainers of transformers and peft. Only `Trainer` is public."""

from typing import Any

from hp.compat import hugging_face

try:
    import transformers
except ModuleNotFoundError as error:
    error.add_note('hp.hf needs transformers and accelerate. In a clone of hp: pip install ".[hf]"')
    raise

if not hugging_face.is_recent(transformers):
    raise ImportError(
        f"hp.hf needs transformers {'.'.join(map(str, hugging_face.OLDEST))} or later, not {transformers.__version__}. "
        "Upgrade it."
    )

__all__ = ["Trainer"]  # noqa: F822


def __getattr__(name: str) -> Any:
    """Loading or generating shouldn't need accelerate, nor wait for transformers' Trainer to be imported."""
    if name != "Trainer":
        raise AttributeError(f"module 'hp.hf' has no attribute {name!r}")
    from hp.hf.trainer import Trainer

    return Trainer
