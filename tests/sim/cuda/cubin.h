// The simulator's "cubin": this header, then a shared object for the host.
#pragma once

#include "device/types.h"

namespace pagewarp::sim {

/// As the major version of both driver and compiler. No real cubin is cached under it.
inline constexpr int kCudaMajor = 99;

struct CubinHeader {
  static constexpr u64 kTag = 0x4D49535057454741;

  u64 tag = kTag;
  int model_version = 0;
  int arch = 0;
  u64 object_bytes = 0;
};

}  // namespace pagewarp::sim
