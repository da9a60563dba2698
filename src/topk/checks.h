// Turns the arguments of `top_k` into what the back ends take, or refuses them.
#pragma once

#include "core/checks.h"
#include "pagewarp/top_k.h"
#include "topk/kernels/problem.h"

namespace pagewarp::topk {

Problem check_top_k(const Checker& check, const TopKTensors& tensors, TieBreak ties);

}  // namespace pagewarp::topk
