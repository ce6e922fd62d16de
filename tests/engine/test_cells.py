"""The cell format gives every bit back, and its top planes are a quantised copy. Kernels and torch agree."""

import pytest
import torch

from engine.core.formats.quantised import QuantScheme
from engine.device.cell_encoding import StoredValues
from engine.device.cells import from_bands, is_open
from engine.device.quantised import Quantised, quantise
from engine.device.reference import Ops
from tests.support.cells import draft_of, encode, unpacked
from tests.support.models import WHERE

pytest.importorskip("triton")
from engine.device.fused import FusedOps
from engine.device.kernels import cell_encoding, cell_rebuild

FUSED, REFERENCE = FusedOps(multiprocessors=6), Ops()
BOTH_OPS = pytest.mark.parametrize(
    "ops", [REFERENCE, pytest.param(FUSED, marks=pytest.mark.slow)], ids=["torch", "kernels"]
)
VALUE_TYPES = pytest.mark.parametrize("value_type", ["bfloat16", "float16"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about NaN


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weights(rows, columns, value_type="bfloat16"):
    return (0.02 * torch.randn(rows, columns)).to(WHERE, getattr(torch, value_type))


def encoded(ops, values, value_type="bfloat16"):
    return encode(ops, StoredValues.from_floats(values, value_type), value_type)


def assert_rebuilt(ops, values, value_type):
    weight = encoded(ops, values, value_type)
    assert torch.equal(unpacked(ops, weight, values.dtype).view(torch.int16), values.view(torch.int16))
    return weight


@VALUE_TYPES
@pytest.mark.parametrize("order", ["sorted", "shuffled"])
@BOTH_OPS
def test_every_bit_pattern_is_rebuilt(ops, value_type, order, monkeypatch):
    if WHERE.type == "cpu":
        # The interpreter's time goes by the number of blocks, and hardly by their size.
        monkeypatch.setattr(cell_rebuild, "_BLOCK_GROUPS", 128)
        monkeypatch.setattr(cell_encoding._BLOCK_GROUPS, "value", 128)
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    if order == "shuffled":
        patterns = patterns[torch.randperm(2**16)]
    assert_rebuilt(ops, patterns.view(getattr(torch, value_type)).view(16, -1).to(WHERE), value_type)


@BOTH_OPS
@VALUE_TYPES
def test_rows_with_outliers_and_zeros_are_rebuilt_and_only_what_is_not_finite_needs_an_open_group(
    ops, value_type
):
    values = weights(16, 992, value_type)
    values[0] = 0
    values[1, ::2] = -0.0
    values[2, 5] = 3000
    values[3] = values[3].abs()
    values[4, 64:96] *= 1e-3
    values[5, 40] = torch.finfo(values.dtype).smallest_normal / 4
    values[6, 33] = torch.nan
    values[6, 991] = -torch.inf
    weight = assert_rebuilt(ops, values, value_type)
    assert is_open(from_bands(weight.grids)[1:, :, 0]).nonzero().tolist() == [[5, 1], [5, 30]]


@pytest.mark.slow
@VALUE_TYPES
def test_the_kernels_encode_as_torch_does_and_rebuild_into_float32(value_type):
    values = weights(16, 1120, value_type)
    ours, theirs = encoded(FUSED, values, value_type), encoded(REFERENCE, values, value_type)
    for got, expected in zip((*ours.planes, ours.grids), (*theirs.planes, theirs.grids), strict=True):
        assert torch.equal(got, expected)
    assert torch.equal(unpacked(FUSED, theirs, torch.float32), values.float())


@BOTH_OPS
@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_quantised_weights_are_rebuilt_as_their_own_format_gives_them(ops, kind):
    scheme = QuantScheme(kind, 64)
    codes = quantise(weights(16, 576), scheme)
    codes.codes[0].view(-1)[:256] = torch.arange(256)
    if kind == "fp8":
        codes.codes[codes.codes & 0x7F == 0x7F] = 0  # These are NaN.
    codes.scales[1, 2] = 0
    expected = unpacked(REFERENCE, Quantised(codes.to_bytes(scheme), scheme, 576), torch.float32)
    weight = encode(ops, StoredValues.from_codes(codes), kind)
    assert torch.equal(unpacked(ops, weight, torch.float32), expected)

    error = unpacked(REFERENCE, draft_of(weight, 4), torch.float32) - expected
    assert error[2:].norm() < 0.15 * expected[2:].norm()


def test_each_plane_halves_the_drafts_error_and_all_take_less_than_twelve_bits():
    values = weights(64, 2048)
    weight = encode(
        REFERENCE, StoredValues.from_floats(values, "bfloat16"), "bfloat16", values.new_ones(2048).float()
    )
    for bits in range(2, 7):
        error = unpacked(REFERENCE, draft_of(weight, bits), torch.float32) - values
        assert float(error.norm() / values.float().norm()) == pytest.approx(1.33 / 2**bits, rel=0.05)
    assert 8 + 0.25 + weight.format.index_bits < 11.7


@pytest.mark.parametrize(
    ("bits", "tokens", "rows", "columns"),
    [(2, 1, 48, 64), (3, 5, 64, 576), (4, 16, 80, 1024), (5, 20, 16, 2880), (6, 64, 48, 512)],
)
def test_a_draft_product_is_that_of_the_cells_middles(bits, tokens, rows, columns):
    dtype = torch.bfloat16 if WHERE.type == "cuda" else torch.float16
    weight = draft_of(encoded(REFERENCE, weights(rows, columns)), bits)
    assert weight.format.has_fused_matmul(tokens, columns, item_bytes=2)
    x = torch.randn(tokens, columns + 16).to(WHERE, dtype)[:, :columns]
    bias = torch.randn(rows).to(WHERE, dtype)
    out = torch.full((tokens, rows + 16), torch.nan, device=WHERE)[:, :rows]
    FUSED.linear_encoded(x, weight, bias, out, scratch=None, matmul_rows=rows)
    expected = x.float() @ unpacked(REFERENCE, weight, torch.float32).T + bias
    torch.testing.assert_close(out, expected, atol=2e-3, rtol=2e-3)
