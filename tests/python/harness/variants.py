"""Variants for the tests, each as C++ and again as Python."""

import torch

from harness.case import Variant

# Each field of Place changes the pattern.
SCORE = Variant(
    """
    float score(float score, Place at) {
      const int mix = at.key + 2 * at.query + 3 * at.position + 5 * at.query_head + 6 * at.kv_head +
                      7 * at.request + 9 * at.query_len + 11 * at.kv_len;
      return score * gain + 0.2f * float(mix & bits);
    }
    """,
    {"gain": (-0.75, "float32"), "bits": (15, "int32")},
    score=lambda score, at: score * -0.75 + 0.2 * (_mix(at) & 15),
)

_STRIDE = (5 << 32) + 987654321
KEEP = Variant(
    "bool keep(Place at) { return ((at.key * stride >> 33) + at.query + at.query_head) % 3 != 0; }",
    {"stride": (_STRIDE, "int64")},
    keep=lambda at: ((at.key * _STRIDE >> 33) + at.query + at.query_head) % 3 != 0,
)

# A sink that depends on the row.
TOTAL = Variant(
    """
    void total(float& max, float& sum, Place at) {
      const float sink = float(4 + at.key + at.query_head - at.query % 3);
      const float higher = fmaxf(max, sink);
      sum = sum * expf(max - higher) + expf(sink - higher);
      max = higher;
    }
    """,
    total=lambda max_, sum_, at: _add_sink(max_, sum_, 4 + at.key + at.query_head - at.query % 3),
)

OUTPUT = Variant(
    """
    float output(float value, int column, float lse, Place at) {
      return value * float(1 + (column + at.query) % 3) + 0.02f * fmaxf(lse, 0.0f) * float(at.key);
    }
    """,
    output=lambda value, column, lse, at: (
        value * (1 + (column + at.query) % 3) + 0.02 * lse.clamp(min=0) * at.key
    ),
)

SIGMOID = Variant(
    "float score(float score, Place at) { return 1 / (1 + expf(2 - score)); }",
    softmax=False,
    score=lambda score, at: (score - 2).sigmoid(),
)

# Scores that were zero stay so, which leaves the exact-mask check its power.
GAIN_AND_KEEP = Variant(
    KEEP.source + "\nfloat score(float score, Place at) { return score * gain; }",
    KEEP.arguments | {"gain": (0.75, "float32")},
    score=lambda score, at: score * 0.75,
    keep=KEEP.keep,
)

EVERY_HOOK = Variant(
    "\n".join(variant.source for variant in (SCORE, KEEP, TOTAL, OUTPUT)),
    SCORE.arguments | KEEP.arguments,
    score=SCORE.score,
    keep=KEEP.keep,
    total=TOTAL.total,
    output=OUTPUT.output,
)


def _mix(at):
    rows = 2 * at.query + 3 * at.position + 5 * at.query_head + 6 * at.kv_head
    return at.key + rows + 7 * at.request + 9 * at.query_len + 11 * at.kv_len


def _add_sink(maximum, total, sink):
    higher = torch.maximum(maximum, sink.double())
    return higher, total * (maximum - higher).exp() + (sink - higher).exp()
