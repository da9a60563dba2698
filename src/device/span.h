// The unit in which kernels move rows of any width. Host and device use the same definition.
#pragma once

namespace pagewarp {

constexpr int kSpanColumns = 8;

/// What the address of a span of such elements must be a multiple of, for it to move as a whole.
constexpr int span_alignment(int element_bytes) { return element_bytes == 1 ? 8 : 16; }

}  // namespace pagewarp
