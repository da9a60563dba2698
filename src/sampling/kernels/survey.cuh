// The one pass over every score: it leaves the largest score and the mass of each chunk.
//
// A block takes a slice of a row, and eight adjacent lanes take a chunk. The kernel reads no random
// offset, so it is the one that advances them.
#pragma once

#include "device/lane_reduce.cuh"
#include "device/ptx/thread.cuh"
#include "sampling/kernels/row.cuh"
#include "sampling/kernels/shapes.h"

namespace pagewarp::sampling {

constexpr int kChunkLanes = kChunk / (4 * kSliceLoads);

PW_INLINE ChunkSummary summarise(const Four (&scores)[kSliceLoads], float scale) {
  float top = minus_infinity();
  PW_UNROLL
  for (int i = 0; i < 4 * kSliceLoads; ++i) top = ptx::max(top, scores[i / 4].at[i % 4]);
  top = reduce_lanes<kChunkLanes>(top, Max{});

  const Weights weights(kLogits ? ptx::max(top, kLeastScore) : 1.0F, scale);
  float mass = 0;
  PW_UNROLL
  for (int i = 0; i < 4 * kSliceLoads; ++i) mass += weights.of(scores[i / 4].at[i % 4]);
  return {top, reduce_lanes<kChunkLanes>(mass, Sum{})};
}

PW_INLINE void advance_offsets(const Problem& problem) {
  const i64 step = i64{ptx::block_count()} * kSliceThreads;
  PW_NO_UNROLL
  for (i64 i = (i64{ptx::block_index()} * kSliceThreads) + ptx::thread_index();
       i < problem.advanced_offsets; i += step) {
    problem.offset.tensor.add(kGlobal, 1, static_cast<int>(i));
  }
}

PW_KERNEL(sampling_survey, kSliceThreads, kResidual ? 4 : 6, Problem) {
  const int row = args.slices.quotient(ptx::block_index());
  const int slice = ptx::block_index() - (row * args.slices.value);
  const int chunk = (slice * (kSlice / kChunk)) + (ptx::thread_index() / kChunkLanes);
  const int lane = ptx::thread_index() % kChunkLanes;
  int columns[kSliceLoads];
  PW_UNROLL
  for (int i = 0; i < kSliceLoads; ++i) {
    columns[i] = (chunk * kChunk) + (4 * ((i * kChunkLanes) + lane));
  }
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();

  const float temperature = kLogits ? args.temperature.of(kGlobal, row) : 1.0F;
  Four scores[kSliceLoads];
  Row(args, row).load(columns, scores);
  advance_offsets(args);
  if (1 << args.crew_shift > args.cluster && slice == 0 && ptx::thread_index() == 0) {
    ptx::store_global(&args.tallies[row].arrivals, 0U);
  }
  const ChunkSummary summary = summarise(scores, scale_of(temperature));
  if (lane == 0 && chunk < args.chunks) {
    ptx::store_global(args.summaries + (i64{row} * args.chunks) + chunk, summary);
  }
}

}  // namespace pagewarp::sampling
