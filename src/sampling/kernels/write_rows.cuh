// A block writes a slice of a filtered row. Each thread reads its scores first, so it may overwrite
// them.
#pragma once

#include "device/ptx/thread.cuh"
#include "sampling/kernels/row.cuh"
#include "sampling/kernels/shapes.h"

namespace pagewarp::sampling {

template <Element kType>
PW_INLINE void store_four(u8* row, int end, int column, const Four& values) {
  constexpr int kBytes = element_bytes(kType);
  using Bits = typename ScoreRow<kType>::Four;
  Bits bits;
  PW_UNROLL
  for (int i = 0; i < kBytes; ++i) {
    if constexpr (kBytes == 4) {
      bits.at[i] = ptx::bits_of(values.at[i]);
    } else {
      bits.at[i] = ptx::pack<kType>(values.at[2 * i], values.at[(2 * i) + 1]);
    }
  }
  if (holds_vectors(row, end, kBytes)) {
    if (column < end) ptx::store_global(reinterpret_cast<Bits*>(row) + (column / 4), bits);
    return;
  }
  PW_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (column + i >= end) break;
    const u32 value = ScoreRow<kType>::bits_in(bits, i);
    if constexpr (kBytes == 4) {
      ptx::store_global(reinterpret_cast<u32*>(row) + column + i, value);
    } else {
      ptx::store_global(reinterpret_cast<u16*>(row) + column + i, static_cast<u16>(value));
    }
  }
}

PW_KERNEL(sampling_write_rows, kSliceThreads, 4, Problem) {
  // The survey read the last slices last, so L2 is likeliest to hold those.
  const int block = ptx::block_count() - 1 - ptx::block_index();
  const int row = args.slices.quotient(block);
  const int first = ((block - (row * args.slices.value)) * kSlice) + (4 * ptx::thread_index());
  int columns[kSliceLoads];
  PW_UNROLL
  for (int i = 0; i < kSliceLoads; ++i) columns[i] = first + (4 * kSliceThreads * i);
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const RowCut cut = ptx::load_global(args.cuts + row);
  const float temperature = kLogits ? args.temperature.of(kGlobal, row) : 1.0F;
  Four scores[kSliceLoads];
  Row(args, row).load(columns, scores);
  const Weights weights(cut.top, scale_of(temperature));
  PW_UNROLL
  for (int i = 0; i < kSliceLoads; ++i) {
    PW_UNROLL
    for (int j = 0; j < 4; ++j) {
      float& score = scores[i].at[j];
      const bool drops = cut.only_column >= 0 ? columns[i] + j != cut.only_column : score < cut.cut;
      if (args.logits_out) {
        score = drops ? minus_infinity() : score;
      } else {
        score = drops ? 0 : weights.of(score) * cut.factor;
      }
    }
    if (kScoreBytes == 4 || args.float32_out) {
      store_four<Element::kF32>(args.out.at<u8>(row), args.vocabulary, columns[i], scores[i]);
    } else {
      store_four<kConfig.type>(args.out.at<u8>(row), args.vocabulary, columns[i], scores[i]);
    }
  }
}

}  // namespace pagewarp::sampling
