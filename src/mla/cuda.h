// MLA on a CUDA device. Each `spec` is a result of `check_spec`.
#pragma once

#include <cstddef>
#include <memory>

#include "mla/backend.h"

namespace pagewarp::mla {

WorkspaceSize cuda_workspace_size(const MlaSpec& spec);
WorkspaceSize cuda_sparse_workspace_size(int device_index, int heads);

// A workspace is aligned to 16 bytes, and holds at least the minimum size.

std::unique_ptr<Backend> make_cuda_backend(const MlaSpec& spec, void* workspace,
                                           std::size_t workspace_bytes);

void run_sparse_on_cuda(int device_index, const SparseRun& sparse, void* workspace,
                        std::size_t workspace_bytes, Stream stream);

}  // namespace pagewarp::mla
