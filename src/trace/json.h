// Just enough JSON to write a trace.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace pagewarp::trace {

inline std::string json_string(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < ' ') {
      result.append("\\u00").append(1, kHex[code / 16]).append(1, kHex[code % 16]);
      continue;
    }
    if (letter == '"' || letter == '\\') result += '\\';
    result += letter;
  }
  return result + '"';
}

/// The members of an object or the items of an array, without the brackets.
class JsonList {
 public:
  JsonList& item(std::string_view json) {
    text_.append(text_.empty() ? "" : ",").append(json);
    return *this;
  }

  JsonList& member(const char* name, std::string_view json) {
    item("\"").text_.append(name).append("\":").append(json);
    return *this;
  }

  JsonList& text(const char* name, std::string_view value) {
    return member(name, json_string(value));
  }

  JsonList& count(const char* name, std::int64_t value) {
    return member(name, std::to_string(value));
  }

  JsonList& flag(const char* name, bool value) { return member(name, value ? "true" : "false"); }

  [[nodiscard]] const std::string& bare() const { return text_; }
  [[nodiscard]] std::string object() const { return '{' + text_ + '}'; }
  [[nodiscard]] std::string array() const { return '[' + text_ + ']'; }

 private:
  std::string text_;
};

}  // namespace pagewarp::trace
