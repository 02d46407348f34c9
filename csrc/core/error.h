#pragma once

#include <cstdio>
#include <sstream>
#include <stdexcept>
#include <string>

namespace hwsafe {

// Selects the class in hwsafe.errors that Python sees.
enum class Fault { kType, kValue, kMetadata, kState, kBackend, kDriver, kOutOfMemory };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Fault fault, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(fault, message.str());
}

// Runs `action` where nothing may be thrown: in destructors, rollbacks and the allocator hook.
template <class Action>
void report_failure(Action action) noexcept {
  try {
    action();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "hwsafe: %s\n", error.what());
  }
}

// The same for giving a resource back, which is worth a second try before it is leaked.
template <class Action>
bool give_back(Action action) noexcept {
  bool done = false;
  try {
    action();
    done = true;
  } catch (const std::exception&) {
    report_failure([&] {
      action();
      done = true;
    });
  }
  return done;
}

}  // namespace hwsafe
