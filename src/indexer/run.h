// Runs checked logits on the device that their tensors are on.
#pragma once

#include "indexer/checks.h"
#include "pagewarp/tensor.h"

namespace pagewarp::indexer {

void run(const Logits& logits, Stream stream);

}  // namespace pagewarp::indexer
