// The narrow floating-point formats.
#pragma once

#include "device/types.h"

namespace pagewarp::sim {

/// The value of every bit pattern of a type of 8 or 16 bits.
const float* values_of(Element type);

}  // namespace pagewarp::sim
