"""Reads a model's weights from its checkpoint, which must hold exactly what its config describes."""

import re
from dataclasses import replace
from functools import partial
from math import gcd

import torch
from torch import Tensor

from engine.core.errors import ModelError
from engine.core.formats.quantised import QuantScheme
from engine.core.progress import NoProgress, Progress
from engine.core.sizes import DType
from engine.core.spec import HEAD_TENSOR, ModelSpec, Part, Weight
from engine.device.quantised import QuantCodes
from engine.weights.codes.readers import CodeReaders
from engine.weights.digest import TensorDigest
from engine.weights.shards import Shards
from engine.weights.stamp import take_stamp
from engine.weights.tensors import TensorReader

_DTYPES: dict[str, DType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_DEQUANTISE_ROWS = 128
_COMPARED_ROWS = 1024
# Headrace quantises neither activations nor KV by a checkpoint's scales.
_ACTIVATION_SCALES = re.compile(
    r"\.(input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point)$|\.[kv]_bias$"
)
# AutoGPTQ gives every matrix a bias, and compressed-tensors has saved symmetric zero points.
_HARMLESS_IF_ZERO = (".bias", ".weight_zero_point")


class Checkpoint:
    """Opening one downloads missing files and checks every header, so a bad file fails before loading.

    The plan that loads it must be made for the spec that `as_stored` returns.
    """

    def __init__(self, model: str, spec: ModelSpec, progress: Progress = NoProgress) -> None:
        self._shards = Shards(model, progress, mtp_head=spec.is_mtp_head)
        self._progress = progress
        self._hashing: TensorDigest | None = None
        self._digest: str | None = None
        self._tensors = TensorReader(self._shards)
        self._code_readers = CodeReaders(self._tensors, spec.quant_config)
        self._has_quant_config = spec.quant_config is not None

        parts = [replace(part, span=None) for weight in spec.weights for part in weight.parts]
        if spec.tied:
            parts = [part for part in parts if part != spec.embedding.parts[0]]
            parts += self._stored_tied_parts(spec)
        used = set()
        for part in dict.fromkeys(parts):
            used.update(self._check_part(part))

        unused = [name for name in self._tensors.stored if name not in used and not self._is_harmless(name)]
        if unused:
            others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise ModelError(
                f"The checkpoint of {model} has the tensor {unused[0]}{others}, which its config.json "
                "does not describe."
            )

    def start_hashing(self, known_digest: str | None = None) -> None:
        """Hashes all tensors in the background, unless their digest is known."""
        self._digest = known_digest
        if known_digest is None:
            self._hashing = TensorDigest(self._shards.tensors)

    @property
    def revision(self) -> str:
        """The digest of all tensors."""
        if self._digest is None:
            self._hashing = self._hashing or TensorDigest(self._shards.tensors)
            self._digest = self._hashing.result(self._progress)
        return self._digest

    def take_stamp(self) -> str | None:
        return take_stamp(self._shards.versions)

    def check_unchanged(self) -> None:
        # The digest must be complete first, so that the check covers the bytes that it read too.
        _ = self.revision
        self._shards.check_unchanged()

    def close(self) -> None:
        if self._hashing is not None:
            self._hashing.close()

    def as_stored(self, spec: ModelSpec, planned_dtype: DType) -> ModelSpec:
        """Corrects the spec by the tensors: whether the head is tied, their type, and which are quantised."""
        if spec.tied:
            spec = self._with_stored_head(spec)
        if spec.quant_config:
            spec = spec.with_schemes(partial(self._code_readers.scheme_of, spec))
        # Float32 holds weights of any type, and a drafter has the type of its target.
        if planned_dtype == "float32" or spec.drafter:
            return spec
        return self._with_stored_dtype(spec)

    def read_codes(
        self, part: Part, rows: range, scheme: QuantScheme, where: torch.device
    ) -> QuantCodes | None:
        reader = self._code_readers.of(part)
        return reader.read(part, rows, scheme.group, where) if reader else None

    def read(self, part: Part, first_row: int, out: Tensor) -> None:
        rows = range(first_row, first_row + len(out))
        if reader := self._code_readers.of(part):
            group_size = gcd(reader.format.group, part.shape[1])
            for start in range(0, len(rows), _DEQUANTISE_ROWS):
                block = slice(start, start + _DEQUANTISE_ROWS)
                out[block] = reader.read(part, rows[block], group_size, out.device).dequantise()
            return

        values = self._tensors.rows(part.name, rows)
        is_narrowed = out.dtype == torch.float16 and values.dtype != torch.float16
        if is_narrowed and values.abs().max().item() > torch.finfo(torch.float16).max:
            raise ModelError(
                f"{part.name} holds values too large for float16. Use --dtype bfloat16 or float32."
            )
        out.copy_(values)

    def _is_quantised(self, part: Part) -> bool:
        return self._code_readers.of(part) is not None

    def _check_part(self, part: Part) -> list[str]:
        """Checks the tensors that hold the part, and returns their names."""
        if reader := self._code_readers.of(part):
            return reader.check(part)
        self._tensors.check(part.name, _DTYPES, part.shape)
        return [part.name]

    def _is_harmless(self, name: str) -> bool:
        """Returns whether the model is the same without this tensor, which the config does not describe."""
        if self._has_quant_config and _ACTIVATION_SCALES.search(name):
            return True
        return name.endswith(_HARMLESS_IF_ZERO) and not self._tensors.whole(name).float().any()

    def _stored_tied_parts(self, spec: ModelSpec) -> list[Part]:
        """A checkpoint whose config ties the head may hold the embedding, the head, or both."""
        embedding = spec.embedding.parts[0]
        candidates = [embedding, replace(embedding, name=HEAD_TENSOR)]
        stored = [
            part for part in candidates if part.name in self._tensors.stored or self._is_quantised(part)
        ]
        return stored or [embedding]

    def _with_stored_head(self, spec: ModelSpec) -> ModelSpec:
        """As in transformers, a stored head that differs from the embedding is not tied to it."""
        parts = self._stored_tied_parts(spec)
        embedding = parts[0]
        head = parts[-1]
        if head != embedding and self._have_equal_values(head, embedding):
            head = embedding
        return replace(
            spec,
            embedding=replace(spec.embedding, parts=(embedding,)),
            matrices=(*spec.matrices[:-1], replace(spec.matrices[-1], parts=(head,))),
        )

    def _have_equal_values(self, first: Part, second: Part) -> bool:
        rows, columns = first.shape
        for start in range(0, rows, _COMPARED_ROWS):
            values = torch.empty(2, min(_COMPARED_ROWS, rows - start), columns)
            self.read(first, start, values[0])
            self.read(second, start, values[1])
            if not torch.equal(values[0], values[1]):
                return False
        return True

    def _with_stored_dtype(self, spec: ModelSpec) -> ModelSpec:
        """Gives the spec a type that holds every weight exactly. Norms of another type stay in float32."""
        norms = [vector for vector in spec.vectors if not vector.name.endswith(".bias")]
        biases = [vector for vector in spec.vectors if vector.name.endswith(".bias")]
        if spec.quant_config:
            # Dequantised weights are rounded anyway, so a bias of another type is no reason for float32.
            dtypes = self._dtypes_of(spec.embedding) or {spec.dtype or "float32"}
        else:
            dtypes = self._dtypes_of(spec.embedding, *spec.matrices, *spec.experts, *biases)
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        in_float32 = {norm.name for norm in norms if self._dtypes_of(norm) != {dtype}}
        vectors = [
            replace(each, sensitive=each.sensitive or each.name in in_float32) for each in spec.vectors
        ]
        return replace(spec, dtype=dtype, vectors=tuple(vectors))

    def _dtypes_of(self, *weights: Weight) -> set[DType]:
        parts = [part for weight in weights for part in weight.parts if not self._is_quantised(part)]
        return {_DTYPES[self._tensors.stored[part.name].dtype] for part in parts}
