// From the arguments of a sampling call to its problem.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/checks.h"
#include "pagewarp/sampling.h"
#include "sampling/kernels/problem.h"

namespace pagewarp::sampling {

std::size_t workspace_bytes(const Checker& check, Device device, std::int64_t rows,
                            std::int64_t vocabulary);

Problem check_sample(const Checker& check, const SampleTensors& tensors,
                     const SamplingFilters& filters, const RandomState& random);

Problem check_filter(const Checker& check, const FilterTensors& tensors,
                     const SamplingFilters& filters);

Problem check_drafts(const Checker& check, const DraftTensors& tensors, const RandomState& random);

}  // namespace pagewarp::sampling
