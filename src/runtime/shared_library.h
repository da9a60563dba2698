// Libraries that are opened at run time, so that one build works with and without them.
#pragma once

#include <string>

namespace pagewarp {

/// It is never closed: the driver and the compiler both keep threads and exit handlers.
class SharedLibrary {
 public:
  /// A name with no slash is looked up on the loader's path. Throws Error with the loader's reason.
  explicit SharedLibrary(const std::string& name);

  /// Points `function` at a symbol. Throws Error if there is none.
  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(address_of(symbol));
  }

  /// Where the loader found it.
  [[nodiscard]] std::string path() const;

 private:
  [[nodiscard]] void* address_of(const char* symbol) const;

  void* handle_;
};

}  // namespace pagewarp
