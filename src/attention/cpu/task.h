// The unit of CPU work, and the builds of the one routine that computes it.
#pragma once

#include "attention/kernels/problem.h"
#include "core/host_memory.h"

namespace pagewarp::attn::cpu {

/// A request's rows for one KV head are packed as `token * group + head in the group`, so that a
/// tile of keys is converted once for all the query heads that share it.
constexpr int kTaskRows = 192;

/// What a plan fixes about the rows of its tensors.
struct RowFormats {
  Element q;
  Element kv;
  Element out;
  int head_dim;
  int value_dim;
};

/// Up to kTaskRows packed rows against all their keys. No two tasks write the same output, and
/// none depends on the thread count, so results repeat bit for bit.
struct Task {
  RowFormats formats;
  Request request;  ///< Within the tensors of the problem.
  int request_index;
  int kv_head;
  int first_row;
  int rows;
};

/// Each writes the task's output rows, and returns the faults that it met.
u32 attend_portable(const Problem& problem, const Task& task);
#ifdef __x86_64__
u32 attend_avx2(const Problem& problem, const Task& task);
u32 attend_avx512(const Problem& problem, const Task& task);
#endif

}  // namespace pagewarp::attn::cpu
