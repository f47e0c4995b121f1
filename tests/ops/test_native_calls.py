import pytest
import torch

from faithsum_fast.ops.backend import CPU_KERNELS, run_native
from faithsum_fast.ops.layer_steps import gated_silu_twin
from faithsum_fast.ops.recording import TapeRecorder

BACKEND = next(iter(CPU_KERNELS))


@pytest.fixture
def fields():
    gate, up = torch.randn(2, 3, 8)
    return {"up_stride": 8, "gate_stride": 8, "width": 8, "rows": 3, "out": torch.zeros(3, 8), "up": up, "gate": gate}


def test_fields_go_by_name_and_a_tape_repeats_the_call(fields):
    def forward():
        run_native(BACKEND, "gated_silu", torch.float32, **fields)
        return fields["out"]

    _, repeat = TapeRecorder()(forward)
    fields["gate"].normal_()
    torch.testing.assert_close(repeat(), gated_silu_twin(fields["gate"], fields["up"]))


@pytest.mark.parametrize(
    ("dropped", "added"),
    [("rows", {}), ("up", {}), ("width", {"widht": 8}), ("", {"depth": 1}), ("", {"up": 64}), ("", {"rows": None})],
)
def test_a_missing_unknown_or_mistyped_field_raises(fields, dropped, added):
    given = {name: value for name, value in fields.items() if name != dropped} | added
    with pytest.raises(TypeError):
        run_native(BACKEND, "gated_silu", torch.float32, **given)
    assert not fields["out"].any()
