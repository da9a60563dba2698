// Runs a checked routing on any back end.
#pragma once

#include "pagewarp/tensor.h"
#include "routing/checks.h"

namespace pagewarp::routing {

void run(const Routing& routing, Stream stream);

}  // namespace pagewarp::routing
