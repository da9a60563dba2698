// From the tensors of a call to a routing that every back end can trust.
#pragma once

#include "core/checks.h"
#include "pagewarp/moe.h"
#include "routing/kernels/problem.h"

namespace pagewarp::routing {

struct Routing {
  Device device;
  Config config;
  Problem problem;
};

/// It looks only at the types of the tensors.
Config check_config(const Checker& check, const RoutingTensors& tensors, i64 experts,
                    const RoutingOptions& options);

Routing check_routing(const Checker& check, const RoutingTensors& tensors,
                      const RoutingOptions& options);

}  // namespace pagewarp::routing
