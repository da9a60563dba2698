// The argument checks of the indexer's logits, schedule and selection.
#pragma once

#include <initializer_list>

#include "core/checks.h"
#include "indexer/kernels/problem.h"
#include "pagewarp/indexer.h"

namespace pagewarp::indexer {

/// Ragged rows meet the keys in groups of this many.
inline constexpr int kRaggedTokens = 4;

struct Logits {
  Device device;
  Form form;
  Problem problem;
};

/// The result has no output yet, and its `key_limit` is all that the keys can hold.
Logits check_inputs(const Checker& check, const IndexerQueries& queries, const IndexerKeys& keys);

void check_output(const Checker& check, const IndexerLogits& out, Logits& logits);

/// No output starts where another does, or an input.
void check_apart(const Checker& check, std::initializer_list<NamedTensor> outputs,
                 const IndexerQueries& queries, const IndexerKeys& keys);

ScheduleProblem check_schedule(const Checker& check, const TensorView& lengths,
                               const TensorView& schedule);

}  // namespace pagewarp::indexer
