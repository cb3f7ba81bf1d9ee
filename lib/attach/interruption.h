// Lets a binding that is compiled with this library end a wait early, as Python does for Ctrl-C.
#pragma once

#include <cstdint>

#include "lib/attach/clock.h"

namespace qs::internal::attach {

class Interruption {
 public:
  // A waiting thread asks after a signal, and at least this often.
  static constexpr int64_t kPeriod = 200 * kMillisecond;

  // A wait that is about to end anyway is left alone. Those under NodeLink's lock are all that
  // short, so Requested may use the reader.
  static bool Ends(int64_t deadline) {
    return current != nullptr && deadline - Now() > kPeriod && current->Requested();
  }

  static constinit inline thread_local Interruption* current = nullptr;

 protected:
  ~Interruption() = default;

 private:
  // Once true it must stay true. The call in progress then fails.
  virtual bool Requested() { return false; }
};

}  // namespace qs::internal::attach
