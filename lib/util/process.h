// The host's process, which may fork or exit while qs is at work.
#pragma once

#include <memory>

#include "absl/status/status.h"

namespace qs::internal {

// Call it before starting threads or opening anything, and go on only if it succeeds. In a child
// that is forked after this, Abandoned() is true.
absl::Status EnterProcess();

// Whether qs's objects must be left alone, because the threads that were using them, and perhaps
// holding their locks, are gone or stuck. Every public call checks this before it touches one.
bool Abandoned();
// OK unless Abandoned().
absl::Status CheckProcess();

// The process has begun to close its nodes, in order to exit.
void BeginExit();
bool Exiting();
inline absl::Status ExitingError() { return absl::CancelledError("the process is exiting"); }
// Makes Abandoned() true, for an exit that could not close the nodes in time.
void AbandonAtExit();

// For destructors: in an abandoned process, empties a smart pointer without destroying its object.
template <typename Pointer>
void LeakIfAbandoned(Pointer& owner) {
  if (Abandoned()) std::construct_at(&owner);
}

}  // namespace qs::internal
