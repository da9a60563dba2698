// The indexer's logits and schedule on the CPU.
#pragma once

#include "indexer/kernels/problem.h"

namespace pagewarp::indexer {

void run_on_cpu(Form form, const Problem& problem);
void run_on_cpu(const ScheduleProblem& problem);

}  // namespace pagewarp::indexer
