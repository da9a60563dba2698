// The exceptions that pagewarp throws, and the faults that only a device can see.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace pagewarp {

/// Base of every pagewarp exception. Thrown as itself for driver and compiler failures.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument has a wrong shape, stride, device or value.
class ValueError : public Error {
 public:
  using Error::Error;
};

/// An argument has a wrong data type.
class TypeError : public Error {
 public:
  using Error::Error;
};

/// Faults in index data, as a set of bits. The host never reads device tensors, so kernels bound
/// such data themselves and record it here. Other requests of the batch are not affected.
using Status = std::uint32_t;

inline constexpr Status kStatusOk = 0;
/// A page id was outside the cache. Its keys and values were read as zeros.
inline constexpr Status kStatusBadPageId = 1;
/// A request's keys reached outside its page list or outside `k` and `v`. It was read as empty.
inline constexpr Status kStatusBadKvLength = 2;
/// A request's queries were outside `q` or the plan's maxima, or overlapped an earlier request's.
/// Its output rows were not written.
inline constexpr Status kStatusBadQueryRange = 4;
/// A run found no schedule of its plan in the workspace, and wrote nothing.
inline constexpr Status kStatusNotScheduled = 8;
/// A mask, or a tensor of positions, was too small for a request. The request was read as empty.
inline constexpr Status kStatusBadMask = 16;
/// A position was outside a table of cosines and sines. The nearest row was used.
inline constexpr Status kStatusBadPosition = 32;
/// A token picked an id that names no expert. That pick was skipped.
inline constexpr Status kStatusBadExpertId = 64;

}  // namespace pagewarp
