// The whole public API.
#pragma once

#include "pagewarp/attention.h"
#include "pagewarp/error.h"
#include "pagewarp/runtime.h"
#include "pagewarp/tensor.h"
