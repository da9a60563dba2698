// The loading warpgroup. One warp fetches the stages, one any scales that TMA cannot, and one the
// terms of each tile.
#pragma once

#include "device/convert.cuh"
#include "device/ptx/cluster.cuh"
#include "device/ptx/cp_async.cuh"
#include "device/ptx/tma.cuh"
#include "device/types.h"
#include "device/warp.cuh"
#include "gemm/kernels/hopper_stages.cuh"
#include "gemm/kernels/problem.h"
#include "gemm/kernels/terms.h"
#include "gemm/kernels/work.h"

namespace pagewarp::gemm {

/// One step's weights, as a format is asked for them.
struct WeightLoad {
  ptx::SharedAddress target;
  ptx::SharedAddress barrier;
  int step;
  u64 policy;
};

/// Each block of a cluster fetches its part of the tokens for all of them. The stage's other rows
/// hold anything, and their sums are dropped.
PW_INLINE void load_tokens(const HopperArgs& args, const Work& work, int step, Stage stage,
                           ptx::SharedAddress barrier) {
  const int first_row =
      (ptx::block_index() % kCluster) * (args.run.division.tile_tokens / kCluster);
  PW_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    const ptx::SharedAddress target =
        stage.tokens().base + (panel * TokenRows::kPanelBytes) + (first_row * 128);
    const int depth = ((step * kPanels) + panel) * kPanelDepth;
    if constexpr (kCluster > 1) {
      ptx::tma_load_multicast(target, args.token_map, depth, work.tokens.first + first_row, 0, 0,
                              barrier, (1 << kCluster) - 1);
    } else {
      ptx::tma_load(target, args.token_map, depth, work.tokens.first, 0, 0, barrier);
    }
  }
}

/// Weights that a single tile of tokens uses should be the first to leave L2.
PW_INLINE u64 weight_policy(const Division& division) {
  const bool read_once = kGrouped ? kTileTokens <= 64 : division.token_tiles == 1;
  return read_once ? ptx::streaming_policy() : ptx::normal_policy();
}

template <class Format>
PW_INLINE void load_stages(const HopperArgs& args) {
  const int token_bytes = kGathers ? 0 : args.run.division.tile_tokens * kPanels * 128;
  StageRing ring = stage_ring();
  for_each_work(args.run, [&](const Work& work) {
    const u64 policy = weight_policy(args.run.division);
    PW_NO_UNROLL
    for (int step = work.first_step; step < work.first_step + work.steps; ++step) {
      const int bytes = token_bytes + Format::bytes(args, work, step);
      ring.wait_until_empty();
      const Stage stage = ring.tile();
      const ptx::SharedAddress barrier = ring.publish_after(bytes);
      if (lane_index() == 0) {
        Format::load(args, work, {stage.weights(), barrier, step, policy});
        if constexpr (!kGathers) load_tokens(args, work, step, stage, barrier);
      }
    }
  });
}

/// Brings the block's first weights into L2 while the previous kernel ends, so that memory does not
/// idle between the two. L2 is coherent, so this is safe even if that kernel writes the weights.
template <class Format>
PW_INLINE void prefetch_weights(const HopperArgs& args) {
  // On an H100, more of the 4-bit weights only delay the first loads.
  constexpr int kSmBytes = (kConfig.form.weights == Weights::kInt4 ? 32 : 64) << 10;
  constexpr int kSteps =
      ceil_div(kSmBytes, kConfig.shape.blocks_per_sm * kConfig.shape.weight_bytes);
  const Work work = args.run.division.work(kConfig, args.run.problem, ptx::block_index() / kCluster,
                                           ptx::block_index() % kCluster, LoadGlobal{});
  if (work.tokens.first > 0) return;
  const u64 policy = weight_policy(args.run.division);
  PW_NO_UNROLL
  for (int step = 0; step < lesser(work.steps, kSteps); ++step)
    Format::prefetch(args, work, work.first_step + step, policy);
}

template <class Format>
PW_INLINE void copy_scales(const RunArgs& args) {
  StageRing ring = stage_ring();
  for_each_work(args, [&](const Work& work) { Format::copy_scales(args.problem, work, ring); });
}

struct WidenBias {
  PW_INLINE float operator()(u16 bits) const {
    float values[2];
    unpack_pair<kConfig.form.out_type>(bits, values);
    return values[0];
  }
};

/// Past the last token or channel it repeats the last one's.
PW_INLINE void load_tile_terms(const Problem& problem, const Work& work, TileTerms terms) {
  PW_NO_UNROLL
  for (int i = lane_index(); i < greater(kTileTokens, kTileChannels); i += 32) {
    const TokenTerms token =
        TokenTerms::of(problem, work.tokens.first + lesser(i, work.tokens.count - 1), LoadGlobal{});
    const ChannelTerms channel = ChannelTerms::of(
        problem, work.tokens.expert, lesser(work.first_channel + i, problem.channels - 1),
        LoadGlobal{}, WidenBias{});
    if (i < kTileTokens) terms.tokens().set(i, token);
    if (i < kTileChannels) {
      terms.scales().set(i, channel.scale);
      terms.biases().set(i, channel.bias);
      terms.sums().set(i, channel.sum);
    }
  }
}

PW_INLINE void load_terms(const RunArgs& args) {
  TermRing ring = term_ring();
  for_each_work(args, [&](const Work& work) {
    if (args.leaves_partials(work)) return;
    ring.wait_until_empty();
    load_tile_terms(args.problem, work, ring.tile());
    ring.publish();
  });
}

}  // namespace pagewarp::gemm
