// Packed weights as FFI arguments.
#pragma once

#include "arguments.h"
#include "pagewarp/packed.h"

namespace pagewarp::bindings {

/// Takes the arguments that `_CHECKPOINT` in _packed.py names.
Checkpoint read_checkpoint(Arguments& in);

/// Takes two arguments: `_info` and `data` of Python's PackedWeights.
PackedWeights read_packed(Arguments& in, const char* name);

}  // namespace pagewarp::bindings
