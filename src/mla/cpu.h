// MLA on the CPU.
#pragma once

#include <memory>

#include "mla/backend.h"

namespace pagewarp::mla {

std::unique_ptr<Backend> make_cpu_backend();

void run_sparse_on_cpu(const SparseRun& sparse);

}  // namespace pagewarp::mla
