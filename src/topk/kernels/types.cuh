// The building blocks, for the type of scores that the kernel is compiled for.
#pragma once

#include "device/order_key.h"
#include "device/row_stream.cuh"
#include "device/score_row.cuh"
#include "topk/kernels/problem.h"

namespace pagewarp::topk {

using Key = OrderKey<kConfig.type>;
using Row = ScoreRow<kConfig.type>;
using Run = ScoreRun<kConfig.type>;
using Stream = RowStream<kConfig.type, kConfig.ring_bytes>;

constexpr int threads_of(const Problem& problem) {
  return kConfig.clustered ? kMaxThreads : problem.threads;
}

constexpr int cluster_shift_of(const Problem& problem) {
  return kConfig.clustered ? problem.cluster_shift : 0;
}

}  // namespace pagewarp::topk
