// Attention on the CPU.
#pragma once

#include <memory>

#include "attention/backend.h"

namespace pagewarp::attn {

/// `spec` has been checked. The back end works inside the calls, needs no workspace, and is
/// never given a variant.
std::unique_ptr<Backend> make_cpu_backend(const AttentionSpec& spec);

}  // namespace pagewarp::attn
