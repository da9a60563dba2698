// A lane's part of a chunk, on its way from the inputs to finished values.
#pragma once

#include "device/activation.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/math.cuh"
#include "device/ptx/memory.cuh"
#include "device/span.cuh"
#include "device/types.h"
#include "layers/kernels/problem.h"
#include "layers/kernels/team.cuh"

namespace pagewarp::layers {

PW_INLINE float activate(float x) {
  if constexpr (kConfig.operation == Operation::kSilu) return silu(x);
  return kConfig.operation == Operation::kGeluTanh ? gelu_tanh(x) : gelu(x);
}

class Chunk {
 public:
  Values values;

  PW_INLINE Chunk(const Problem& args, const Team& team)
      : team_(team),
        x_(team.start_in(args.x, kConfig.type)),
        second_(kConfig.has_second() ? team.start_in(args.second, kConfig.type) : nullptr),
        weight_(kConfig.weights > 0 ? team.start_in(args.weight, kConfig.weight_type) : nullptr),
        bias_(kConfig.weights > 1 ? team.start_in(args.bias, kConfig.weight_type) : nullptr) {}

  [[nodiscard]] PW_INLINE u64 address_bits() const {
    return reinterpret_cast<u64>(x_) | reinterpret_cast<u64>(second_);
  }

  /// Once is enough, and prefetches of one line by every row would queue in L2.
  PW_INLINE void prefetch_weights() const {
    if (team_.token != 0) return;
    PW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int column = Team::column(0, step);
      if (column >= team_.end_for(column)) break;
      if (kConfig.weights > 0) ptx::prefetch_line(weight_ + (column * WeightSpan::kBytes));
      if (kConfig.weights > 1) ptx::prefetch_line(bias_ + (column * WeightSpan::kBytes));
    }
  }

  /// Sets `values` to the rows to normalise, or else to the results.
  PW_INLINE void load(int turn) {
    InputSpan x[kSteps];
    InputSpan second[kSteps];
    PW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int column = Team::column(turn, step);
      const int end = team_.end_for(column);
      if constexpr (kShape.staged) {
        ptx::copy_async(staging(step, 0), x_ + (column * InputSpan::kBytes), column < end);
        ptx::copy_async(staging(step, 1), second_ + (column * InputSpan::kBytes), column < end);
      } else {
        x[step] = InputSpan::load(x_, column, end);
        if (kConfig.has_second()) second[step] = InputSpan::load(second_, column, end);
      }
      if (kConfig.weights > 0) weights_[step] = WeightSpan::load(weight_, column, end);
      if (kConfig.weights > 1) biases_[step] = WeightSpan::load(bias_, column, end);
    }
    if constexpr (kShape.staged) {
      ptx::commit_copies();
      ptx::wait_copies<0>();
    }
    PW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (kShape.staged) {
        x[step] = ptx::load_shared<InputSpan>(staging(step, 0));
        second[step] = ptx::load_shared<InputSpan>(staging(step, 1));
      }
      x[step].widen(values[step]);
      if (kConfig.has_second()) combine(values[step], second[step]);
    }
  }

  PW_INLINE void store_residual(int turn) const {
    PW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int column = Team::column(turn, step);
      InputSpan::rounded(values[step]).store(second_, column, team_.end_for(column));
    }
  }

  /// Columns past the row's end stay 0.
  PW_INLINE void subtract(float mean, int turn) {
    PW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int column = Team::column(turn, step);
      PW_UNROLL
      for (int i = 0; i < kSpanColumns; ++i) {
        if (column + kWeave.run_start(i) < team_.end_for(column)) values[step][i] -= mean;
      }
    }
  }

  PW_INLINE void normalise(float factor, float weight_offset) {
    PW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      SpanFloats weights;
      SpanFloats biases;
      if (kConfig.weights > 0) weights_[step].widen(weights);
      if (kConfig.weights > 1) biases_[step].widen(biases);
      PW_UNROLL
      for (int i = 0; i < kSpanColumns; ++i) {
        float& value = values[step][i];
        value *= factor;
        if (kConfig.weights == 1) value *= weights[i] + weight_offset;
        if (kConfig.weights == 2) value = ptx::fma(value, weights[i] + weight_offset, biases[i]);
      }
    }
  }

  /// Of the values, or of their squares.
  template <bool kSquares>
  [[nodiscard]] PW_INLINE float sum() const {
    float chains[2] = {};
    PW_UNROLL
    for (const SpanFloats& span : values) {
      PW_UNROLL
      for (int i = 0; i < kSpanColumns; ++i) {
        chains[i % 2] = ptx::fma(span[i], kSquares ? span[i] : 1, chains[i % 2]);
      }
    }
    return chains[0] + chains[1];
  }

 private:
  using InputSpan = StoredSpan<kConfig.type, kWeave>;
  using WeightSpan = StoredSpan<kConfig.weight_type, kWeave>;

  /// Each thread reads only what it has copied.
  static PW_INLINE ptx::SharedAddress staging(int step, int input) {
    const int span = (((2 * step) + input) * kShape.threads()) + ptx::thread_index();
    return ptx::shared_base() + Shape::kStagingOffset + (16 * span);
  }

  static PW_INLINE void combine(SpanFloats& span, const InputSpan& second) {
    SpanFloats others;
    second.widen(others);
    PW_UNROLL
    for (int i = 0; i < kSpanColumns; ++i) {
      span[i] = kConfig.residual ? span[i] + others[i] : activate(span[i]) * others[i];
    }
  }

  const Team& team_;
  const u8* x_;
  u8* second_;
  const u8* weight_;
  const u8* bias_;
  WeightSpan weights_[kSteps];
  WeightSpan biases_[kSteps];
};

}  // namespace pagewarp::layers
