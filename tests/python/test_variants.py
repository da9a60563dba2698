"""A user's own variant, compiled into the kernels, against the same hooks in float64."""

from dataclasses import replace

import pytest
import torch
from harness import variants
from harness.batch import Batch
from harness.case import Case, Variant, cases
from harness.forms import EVERYTHING, SPLIT, UNSPLIT, in_every_form, with_options
from harness.step import Step, check

pytestmark = pytest.mark.only("sim", "gpu")

MIXED = Case([(1, 200), (3, 129), (40, 275)])


@cases(unsplit=UNSPLIT, split=SPLIT)
@with_options(
    score={"variant": variants.SCORE, "positions": "both"},
    keep={"variant": variants.KEEP, "scores": "zero"},
    total={"variant": variants.TOTAL},
    output={"variant": variants.OUTPUT, "v_scale": "number", "out_scale": "head"},
)
def test_hook(target, options, case):
    check(target, replace(case, **options))


@in_every_form
@with_options(
    no_softmax={"variant": variants.SIGMOID, "with_lse": False, "v_scale": "head"},
    with_every_option={"variant": variants.EVERY_HOOK, **EVERYTHING},
)
def test_variant(target, options, case):
    check(target, replace(case, **options))


def test_without_softmax_keys_before_the_window_add_nothing(target):
    check(target, replace(SPLIT, variant=variants.SIGMOID, with_lse=False, window_left=300))


def test_total_runs_for_a_row_that_sees_no_key(target):
    _, lse = check(target, Case([(2, 0), (30, 4)], variant=variants.TOTAL))
    assert lse.isfinite().all()


@pytest.mark.only("gpu")
def test_a_request_with_no_keys_has_the_same_positions_in_both_kernels(target):
    variant = Variant("float output(float, int, float, Place at) { return at.position; }")
    step = Step(target, Batch(Case([(1, 0), (30, 0)], variant=variant)))
    step.enqueue()
    assert step.results()[0][:31, 0, 0].tolist() == [0, *range(30)]


def lookups(length):
    """Reads tensors of every type from 7 before their starts, and past their ends if short."""
    generator = torch.Generator().manual_seed(length)

    def table(low, high, dtype):
        """The neighbours in its storage are not zero."""
        values = low + (high - low) * torch.rand(length + 32, generator=generator)
        values[:16] = values[-16:] = high
        return values.to(dtype)[16:-16]

    tables = {
        "f32": table(-1, 1, torch.float32),
        "f16": table(-1, 1, torch.float16),
        "bf16": table(-1, 1, torch.bfloat16),
        "ints": table(-4, 4, torch.int32),
        "longs": table(-(1 << 40), 1 << 40, torch.int64),
        "bytes": table(0, 255, torch.uint8),
        "hide": table(0, 1.5, torch.uint8).bool(),
    }
    weights = {"f32": 1, "f16": 1, "bf16": 1, "ints": 1 / 4, "longs": 2**-40, "bytes": 1 / 128}

    def read(name, at):
        return torch.nn.functional.pad(tables[name].double(), (7, at.kv_len))[at.key]

    return Variant(
        """
        float score(float score, Place at) {
          const int i = at.key - 7;
          return score + f32[i] + f16[i] + bf16[i] + float(ints[i]) / 4 +
                 float(longs[i]) / float(1LL << 40) + float(bytes[i]) / 128;
        }
        bool keep(Place at) { return !hide[at.key - 7]; }
        """,
        tables,
        score=lambda score, at: score + sum(read(n, at) * w for n, w in weights.items()),
        keep=lambda at: read("hide", at) == 0,
    )


@pytest.mark.parametrize("length", [300, 100, 0])
def test_tensors_of_each_type_read_zero_out_of_range(target, length):
    check(target, replace(MIXED, variant=lookups(length)))


def test_arguments_change_between_runs(target):
    step = Step(target, Batch(replace(MIXED, variant=variants.SCORE)))
    step.enqueue()
    step.verify()
    step.load(step.batch)
    step.run(variant_args={"gain": 1.0, "bits": 0})
    step.verify(variant=None)


def test_compile_error_names_the_users_line_and_spares_the_plan(target):
    broken = Variant("float score(float score, Place at) {\n\n  return score * missing;\n}")
    step = Step(target, Batch(Case([(1, 40)], variant=broken)))
    step.schedule()
    with pytest.raises((ValueError, RuntimeError), match=r"\bvariant[(:]3\b.*missing"):
        step.run()
    step.run(variant=None, variant_args=None)
    step.verify(variant=None)
