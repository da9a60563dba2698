// From 4-bit and 8-bit records to the weights that the kernels multiply.
#include <array>
#include <cstring>

#include "core/float_formats.h"
#include "gemm/kernels/packed_layout.h"
#include "gemm/packed.h"

namespace pagewarp::gemm {
namespace {

template <Element kType, Weights kWeights>
void widen_record_row(const Form& form, const u8* record, int row, int count, float* out) {
  const RecordLayout layout{kWeights, form.group, form.zero_points};
  std::array<float, kRecordDepth> values;
  for (int first = 0; first < count; first += layout.group) {
    const int term = RecordLayout::term_index(first / layout.group, row);
    u16 scale_bits = 0;
    std::memcpy(&scale_bits, &record[layout.scales() + (2 * term)], 2);
    const float scale = float_from_code<kType>(scale_bits);
    const int zero = layout.zero_points ? record[layout.zeros() + term] : 1 << (layout.bits() - 1);
    for (int column = first; column < first + layout.group; ++column) {
      const int bit = layout.code_bit(row, column);
      const int code = (record[bit >> 3] >> (bit & 7)) & ((1 << layout.bits()) - 1);
      values[column] = static_cast<float>(code - zero) * scale;
    }
  }
  for (int i = 0; i < count; ++i)
    out[i] = float_from_code<kType>(code_from_float<kType>(values[i]));
}

template <Element kType>
auto widener_of(Weights weights) {
  return weights == Weights::kInt4 ? widen_record_row<kType, Weights::kInt4>
                                   : widen_record_row<kType, Weights::kInt8>;
}

}  // namespace

void widen_packed(const Form& form, const Problem& problem, int expert, int first_channel,
                  float* rows) {
  const RecordLayout layout = RecordLayout::of(form);
  const auto widen = form.type == Operand::kF16 ? widener_of<Element::kF16>(form.weights)
                                                : widener_of<Element::kBF16>(form.weights);
  const u8* record = problem.weights + (expert * problem.expert_stride) +
                     (first_channel / kSlabChannels * layout.slab_bytes(problem.depth));
  for (int column = 0; column < problem.depth; column += kRecordDepth, record += layout.bytes()) {
    for (int i = 0; i < kWidenedChannels; ++i) {
      widen(form, record, (first_channel + i) % kSlabChannels,
            lesser(kRecordDepth, problem.depth - column), rows + (i64{i} * problem.depth) + column);
    }
  }
}

}  // namespace pagewarp::gemm
