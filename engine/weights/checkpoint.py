"""Reads a model's weights from its checkpoint."""

import logging
from dataclasses import replace
from functools import cached_property
from hashlib import blake2b
from math import gcd

import torch
from torch import Tensor

from engine.core.errors import ModelError
from engine.core.quantisation import Scheme
from engine.core.spec import ModelSpec, Part, Weight
from engine.device.quantised import Codes
from engine.weights.published import PublishedCodes
from engine.weights.tensors import Tensors

logger = logging.getLogger(__name__)

_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_DECODED_ROWS = 128


class Checkpoint:
    """Opening downloads what is missing and checks every header, so a bad file is refused before loading."""

    def __init__(self, model: str, spec: ModelSpec) -> None:
        tensors = self._tensors = Tensors(model)
        self._codes = PublishedCodes(tensors, spec.published) if spec.published else None
        self._used: set[str] = set()
        for part in dict.fromkeys(replace(part, span=None) for each in spec.weights for part in each.parts):
            if self._codes and (names := self._codes.names(part)):
                self._codes.check(part)
                self._used.update(names)
            else:
                self._check_header(model, part)
                self._used.add(part.name)

        plain = next(
            (part for each in spec.matrices for part in each.parts if not self._is_coded(part)), None
        )
        stored = _DTYPES[tensors.stored[(plain or spec.embedding.parts[0]).name].dtype]
        if spec.dtype not in (None, stored, "float32"):
            logger.warning(
                "The config of %s says %s, but its tensors are %s. Only --dtype %s keeps them exact.",
                *(model, spec.dtype, stored, stored),
            )
        if spec.tied and "lm_head.weight" in tensors.stored:
            self._check_tied(model, spec.embedding.parts[0])

    @cached_property
    def revision(self) -> str:
        """A digest of the hub's commit, if the files are from there, and of every tensor's first values.

        A folder has no revision of its own, and to hash all of it would double the time to load.
        """
        tensors = self._tensors
        commits = {path.parent.name for path in tensors.paths if path.parent.parent.name == "snapshots"}
        digest = blake2b(repr(sorted(commits)).encode(), digest_size=8)
        for name in sorted(self._used):
            values = (
                tensors.rows(name, range(1)) if len(tensors.stored[name].shape) > 1 else tensors.whole(name)
            )
            digest.update(values.flatten().contiguous().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()

    @property
    def fingerprint(self) -> str:
        return repr(
            [self.revision, *((s.st_size, s.st_mtime_ns) for s in (p.stat() for p in self._tensors.paths))]
        )

    def as_stored(self, spec: ModelSpec) -> ModelSpec:
        """A config does not always list every matrix that its makers left unquantised."""

        def scheme_of(weight: Weight) -> Scheme | None:
            return weight.scheme if all(map(self._is_coded, weight.parts)) else None

        return spec.with_schemes(scheme_of) if spec.published else spec

    def published(self, part: Part, rows: range, scheme: Scheme, where: torch.device) -> Codes | None:
        return self._codes.read(part, rows, scheme.group, where) if self._codes else None

    def read(self, part: Part, first_row: int, out: Tensor) -> None:
        wanted = range(first_row, first_row + len(out))
        if self._codes and self._is_coded(part):
            for first in wanted[::_DECODED_ROWS]:
                some = range(first, min(first + _DECODED_ROWS, wanted.stop))
                codes = self._codes.read(part, some, gcd(self._codes.group, part.shape[1]), out.device)
                out[first - first_row :][: len(some)] = codes.values()
            return
        rows = self._tensors.rows(part.name, wanted)
        if out.dtype == torch.float16 != rows.dtype and rows.abs().max().item() > torch.finfo(out.dtype).max:
            raise ModelError(
                f"{part.name} holds values too large for float16. Use --dtype bfloat16 or float32."
            )
        out.copy_(rows)

    def _is_coded(self, part: Part) -> bool:
        return bool(self._codes and self._codes.names(part))

    def _check_header(self, model: str, part: Part) -> None:
        if (stored := self._tensors.stored.get(part.name)) is None:
            raise ModelError(f"The checkpoint of {model} lacks the tensor {part.name}.")
        if stored.dtype not in _DTYPES:
            raise ModelError(
                f"{stored} is {stored.dtype}, which config.json does not explain; only bf16, fp16 and fp32 "
                "weights load without a quantization_config that names their format."
            )
        if stored.shape != part.shape:
            raise ModelError(
                f"{stored} has shape {list(stored.shape)}, but config.json implies {list(part.shape)}."
            )

    def _check_tied(self, model: str, embedding: Part) -> None:
        rows = range(min(embedding.shape[0], 256))
        if not torch.equal(
            self._tensors.rows(embedding.name, rows), self._tensors.rows("lm_head.weight", rows)
        ):
            raise ModelError(
                f"The config of {model} ties the embeddings, but its checkpoint has a different "
                "lm_head.weight. Set tie_word_embeddings to false in config.json."
            )
