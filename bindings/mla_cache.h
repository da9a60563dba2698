// An MLA cache, as python/pagewarp/_mla_cache.py passes it.
#pragma once

#include "arguments.h"
#include "pagewarp/mla.h"

namespace pagewarp::bindings {

inline MlaCache read_mla_cache(Arguments& in) {
  return {.rows = in.tensor("cache.rows"),
          .rope = in.optional_tensor("cache.rope"),
          .latent_scale = in.scale("cache.latent_scale"),
          .rope_scale = in.scale("cache.rope_scale")};
}

}  // namespace pagewarp::bindings
