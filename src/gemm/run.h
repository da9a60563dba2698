// Runs a checked product of any weight format, on any back end.
#pragma once

#include <cstddef>

#include "gemm/choose.h"
#include "gemm/kernels/problem.h"
#include "pagewarp/tensor.h"

namespace pagewarp::gemm {

/// The workspace is aligned to 16 bytes, and may be empty. A product with no output does nothing.
/// The form's fusion comes from `fusion_for`, and `row_offsets` is given if that gathers.
void run(Device device, const Form& form, const Problem& problem, void* workspace,
         std::size_t workspace_bytes, Stream stream, const u32* row_offsets = nullptr);

/// All the workspace that `run` would use if it had plenty.
std::size_t wanted_workspace_bytes(Device device, const Form& form, const Problem& problem);

/// The most tokens of a TokenTile, for a grouped run of this many rows.
int tile_tokens(Device device, const Form& form, int tokens, int channels, int depth, int experts);

/// As much of `wanted` as such a run can do.
Fusion fusion_for(Device device, const Form& form, int tokens, const Problem& weights,
                  Fusion wanted);

}  // namespace pagewarp::gemm
