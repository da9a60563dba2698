#include "runtime/tuning.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <span>
#include <sstream>
#include <system_error>

#include "pagewarp/error.h"

namespace pagewarp {
namespace {

struct Range {
  std::string_view field;
  int low;
  int high;
};

// The fields that may be set. These bounds keep the host's arithmetic sound; whether a kernel
// exists for a value is for its compile to say.
constexpr auto kAttentionFields = std::to_array<Range>({
    {"math_warps", 1, 32},
    {"fragments", 1, 16},
    {"tile_keys", 8, 1024},
    {"kv_stages", 1, 16},
    {"query_stages", 1, 16},
    {"blocks_per_sm", 1, 32},
    {"query_in_registers", 0, 1},
    {"max_head_shift", 0, 5},
    {"least_box_keys", 1, 1024},
    {"item_cost", 0, 4096},
    {"split_cost", 0, 4096},
    {"merge_cost", 0, 4096},
    {"least_piece", 1, 4096},
    {"least_merged_later", 2, 4096},
    {"spare_percent", 0, 100},
    {"step_time", 1, 4096},
});

constexpr auto kGemmFields = std::to_array<Range>({
    {"blocks_per_sm", 1, 32},
    {"warpgroups", 1, 8},
    {"slabs", 1, 8},
    {"columns", 8, 256},
    {"panels", 1, 16},
    {"stages", 1, 32},
    {"cluster", 1, 2},
    {"splits", 1, 4096},
    {"whole_tiles", 0, 1 << 29},
    {"sums_in_cluster", 0, 1},
    {"token_rows", 0, 1},
});

constexpr auto kMlaFields = std::to_array<Range>({
    {"teams", 1, 4096},
    {"split", 0, 1},
});

std::span<const Range> fields_of(std::string_view kernel) {
  if (kernel == "wide" || kernel == "narrow") return kAttentionFields;
  if (kernel == "gemm") return kGemmFields;
  if (kernel == "mla") return kMlaFields;
  return {};
}

/// Short and in ASCII, whatever the variable holds.
[[noreturn]] void refuse(std::string text, const std::string& reason) {
  constexpr std::size_t kMostShown = 80;
  if (text.size() > kMostShown) text = text.substr(0, kMostShown) + "...";
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  throw ValueError("PAGEWARP_TUNE has '" + text + "'" + reason);
}

void check(const std::string& key, int value) {
  const std::size_t dot = key.find('.');
  const std::span<const Range> fields = fields_of(key.substr(0, dot));
  const auto range = std::ranges::find(fields, key.substr(dot + 1), &Range::field);
  if (range == fields.end()) refuse(key, ", which is no kernel's field");
  if (value < range->low || value > range->high) {
    refuse(key + "=" + std::to_string(value), "; it must be from " + std::to_string(range->low) +
                                                  " to " + std::to_string(range->high));
  }
}

}  // namespace

Tuning::Tuning() {
  const char* text = std::getenv("PAGEWARP_TUNE");
  if (text == nullptr) return;
  std::istringstream entries(text);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const std::size_t equals = entry.find('=');
    const char* end = entry.data() + entry.size();
    int value = 0;
    const auto parsed = std::from_chars(entry.data() + (equals + 1), end, value);
    if (equals == std::string::npos || parsed.ec != std::errc{} || parsed.ptr != end) {
      refuse(entry, "; each entry must be kernel.field=number");
    }
    const std::string key = entry.substr(0, equals);
    check(key, value);
    values_[key] = value;
  }
}

std::optional<int> Tuning::take(std::string_view kernel, std::string_view field) const {
  if (values_.empty()) return std::nullopt;
  const auto found = values_.find(std::string(kernel) + "." + std::string(field));
  if (found == values_.end()) return std::nullopt;
  return found->second;
}

}  // namespace pagewarp
