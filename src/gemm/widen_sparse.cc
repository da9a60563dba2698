// From sparse records to the weights that the kernels multiply, zeros included.
#include <algorithm>
#include <array>
#include <cstring>

#include "core/float_formats.h"
#include "gemm/kernels/packed_layout.h"
#include "gemm/kernels/sparse_layout.h"
#include "gemm/sparse.h"

namespace pagewarp::gemm {
namespace {

using Survivors = std::array<float, 2 * kRecordRuns>;

int nibble_at(const u8* bytes, int bit) { return (bytes[bit >> 3] >> (bit & 7)) & 0xF; }

Survivors fp8_survivors(const u8* record, int row) {
  Survivors values;
  for (int i = 0; i < std::ssize(values); ++i) {
    values[i] = float_from_code<Element::kE4M3>(record[fp8_survivor_byte(row, i)]);
  }
  return values;
}

template <Element kType>
Survivors int4_survivors(const RecordLayout& layout, const u8* record, int row) {
  Survivors values;
  const int count = layout.group / 2;
  for (int group = 0; group < layout.groups(); ++group) {
    const int term = RecordLayout::term_index(group, row);
    u16 scale = 0;
    std::memcpy(&scale, &record[layout.scales() + (2 * term)], sizeof(scale));
    const int zero = layout.zero_points ? record[layout.zeros() + term] : 8;
    for (int i = group * count; i < (group + 1) * count; ++i) {
      const auto steps = static_cast<float>(nibble_at(record, layout.code_bit(row, i)) - zero);
      values[i] =
          float_from_code<kType>(code_from_float<kType>(steps * float_from_code<kType>(scale)));
    }
  }
  return values;
}

void widen_sparse_row(const Form& form, const u8* record, int row, int count, float* out) {
  const RecordLayout layout = RecordLayout::of(form);
  const auto of_int4 =
      form.type == Operand::kF16 ? int4_survivors<Element::kF16> : int4_survivors<Element::kBF16>;
  const Survivors values =
      form.type == Operand::kE4M3 ? fp8_survivors(record, row) : of_int4(layout, record, row);
  std::fill_n(out, count, 0.0F);
  for (int i = 0; i < count / 2; ++i) {
    const int pair = nibble_at(record + layout.positions(), position_bit(form.weights, row, i / 2));
    out[(i / 2 * 4) + ((pair >> (i % 2 * 2)) & 3)] = values[i];
  }
}

}  // namespace

void widen_sparse(const Form& form, const Problem& problem, int /*expert*/, int first_channel,
                  float* rows) {
  const RecordLayout layout = RecordLayout::of(form);
  const u8* record =
      problem.weights + (first_channel / kSlabChannels * layout.slab_bytes(problem.depth));
  for (int column = 0; column < problem.depth; column += kRecordDepth, record += layout.bytes()) {
    for (int i = 0; i < kWidenedChannels; ++i) {
      widen_sparse_row(form, record, (first_channel + i) % kSlabChannels,
                       lesser(kRecordDepth, problem.depth - column),
                       rows + (i64{i} * problem.depth) + column);
    }
  }
}

}  // namespace pagewarp::gemm
