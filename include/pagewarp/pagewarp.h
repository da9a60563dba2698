// The whole public API.
#pragma once

#include "pagewarp/attention.h"
#include "pagewarp/cascade.h"
#include "pagewarp/error.h"
#include "pagewarp/gemm.h"
#include "pagewarp/indexer.h"
#include "pagewarp/kv_cache.h"
#include "pagewarp/layers.h"
#include "pagewarp/merge.h"
#include "pagewarp/mla.h"
#include "pagewarp/moe.h"
#include "pagewarp/packed.h"
#include "pagewarp/rope.h"
#include "pagewarp/runtime.h"
#include "pagewarp/sampling.h"
#include "pagewarp/tensor.h"
#include "pagewarp/top_k.h"
