// Norms, gates and quantisers: load a row, make the passes over it that the config needs, store it.
//
// The passes find the mean, the variance and the largest magnitude, and each ends in one reduction.
// A row of one chunk stays in registers throughout. A longer one is loaded again by each pass, and
// only the last pass writes. An element is read and written by one thread, so in place is safe.
#pragma once

#include "device/ptx/math.cuh"
#include "device/ptx/thread.cuh"
#include "device/types.h"
#include "layers/kernels/chunk.cuh"
#include "layers/kernels/output.cuh"
#include "layers/kernels/problem.h"
#include "layers/kernels/team.cuh"

namespace pagewarp::layers {

/// What has been done to the values of a chunk.
enum class Stage : int { kLoaded, kCentred, kFinished };

class Row {
 public:
  PW_INLINE Row(const Problem& args, const Team& team)
      : args_(args), team_(team), chunk_(args, team) {}

  [[nodiscard]] PW_INLINE u64 address_bits() const { return chunk_.address_bits(); }
  PW_INLINE void prefetch_weights() const { chunk_.prefetch_weights(); }

  PW_INLINE void load() {
    if (!kHeld) return;
    chunk_.load(0);
    if (kConfig.residual) chunk_.store_residual(0);
  }

  PW_INLINE void centre() {
    float sum = 0;
    pass<Stage::kLoaded>([&](int) { sum += chunk_.sum<false>(); });
    mean_ = reduce_team<Reduction::kMean>(sum, Sum{}) / kConfig.width;
    if (kHeld) chunk_.subtract(mean_, 0);
  }

  PW_INLINE void normalise() {
    float sum = 0;
    pass<Stage::kCentred>([&](int) { sum += chunk_.sum<true>(); });
    sum = reduce_team<Reduction::kVariance>(sum, Sum{});
    factor_ = rsqrtf(ptx::fma(sum, 1.0F / kConfig.width, args_.eps));
    if (kHeld) chunk_.normalise(factor_, args_.weight_offset);
  }

  /// In this lane.
  PW_INLINE float magnitude() {
    float largest = 0;
    pass<Stage::kFinished>([&](int) {
      PW_UNROLL
      for (const SpanFloats& span : chunk_.values) largest = largest_magnitude(span, largest);
    });
    return largest;
  }

  PW_INLINE void store(Output& output) {
    pass<Stage::kFinished, true>([&](int turn) {
      PW_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        output.store(chunk_.values[step], Team::column(turn, step));
      }
    });
  }

 private:
  static constexpr bool kHeld = kShape.turns == 1;

  /// Calls `visit(turn)` with each chunk at that stage.
  template <Stage kStage, bool kLast = false, class Visit>
  PW_INLINE void pass(Visit visit) {
    PW_NO_UNROLL
    for (int turn = 0; turn < kShape.turns; ++turn) {
      if constexpr (!kHeld) {
        chunk_.load(turn);
        if (kLast && kConfig.residual) chunk_.store_residual(turn);
        if (kStage != Stage::kLoaded && kConfig.operation == Operation::kLayerNorm) {
          chunk_.subtract(mean_, turn);
        }
        if (kStage == Stage::kFinished && kConfig.is_norm()) {
          chunk_.normalise(factor_, args_.weight_offset);
        }
      }
      visit(turn);
    }
  }

  const Problem& args_;
  const Team& team_;
  Chunk chunk_;
  float mean_ = 0;
  float factor_ = 1;
};

PW_KERNEL(layer, kShape.threads(), 1, Problem) {
  ptx::let_next_kernel_start();
  const Team team(args);
  Row row(args, team);
  Output output(args, team);
  row.prefetch_weights();
  // It is never true. Without it, ptxas puts off computing the addresses until after the wait.
  if ((row.address_bits() | output.address_bits()) == 0) return;
  ptx::wait_for_previous_kernel();

  output.load_given_scale();
  row.load();
  if constexpr (kConfig.operation == Operation::kLayerNorm) row.centre();
  if constexpr (kConfig.is_norm()) row.normalise();
  if constexpr (kConfig.scaling == Scaling::kRow) output.compute_row_scale(row.magnitude());
  if constexpr (kConfig.scaling == Scaling::kTensor) {
    output.raise_tensor_scale(row.magnitude());
  } else {
    row.store(output);
  }
}

}  // namespace pagewarp::layers
