#include "lib/util/process.h"

#include <dlfcn.h>
#include <link.h>
#include <openssl/crypto.h>
#include <pthread.h>

#include <atomic>
#include <cstdint>

#include "lib/util/per_thread.h"
#include "lib/util/shared_threads.h"
#include "lib/util/status.h"
#include "lib/util/tasks.h"

namespace qs::internal {
namespace {

enum class State : uint8_t { kUnused, kInUse, kExiting, kExitStuck, kForked };
constinit std::atomic<State> state = State::kUnused;

void AfterForkInChild() {
  if (state == State::kUnused) return;
  state = State::kForked;
  // Node::Get's fast path does not check Abandoned(), but only a thread with a slot of its own
  // takes that path. Giving up the slot sends this thread through the check.
  thread_slot = kSharedSlot;
}

// Runs before the host's static initializers, which may open a node.
[[gnu::constructor(101)]] void WatchForForks() {
  pthread_atfork(nullptr, nullptr, AfterForkInChild);
}

// qs's shared threads and exit handler outlive its nodes, so dlclose must not unmap their code.
void KeepModuleLoaded() {
  Dl_info info{};
  void* found = nullptr;
  if (dladdr1(&state, &info, &found, RTLD_DL_LINKMAP) == 0) return;
  const char* const name = static_cast<const link_map*>(found)->l_name;  // Empty for the program.
  if (name[0] != '\0') dlopen(name, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

}  // namespace

absl::Status EnterProcess() {
  if (State unused = State::kUnused; state.compare_exchange_strong(unused, State::kInUse)) {
    KeepModuleLoaded();
  }
  QS_RETURN_IF_ERROR(CheckProcess());
  // By default OpenSSL frees its state at exit, under the threads that are still using it.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  return StartSharedThreads();
}

bool Abandoned() { return state.load(std::memory_order_relaxed) >= State::kExitStuck; }

absl::Status CheckProcess() {
  if (!Abandoned()) [[likely]] {
    return absl::OkStatus();
  }
  if (state == State::kExitStuck) return ExitingError();
  return absl::FailedPreconditionError(
      "this process was forked from one that had used qs, whose threads it lacks; fork before "
      "the first Open or Connect, or call exec");
}

void BeginExit() { state = State::kExiting; }
bool Exiting() { return state >= State::kExiting; }
void AbandonAtExit() { state = State::kExitStuck; }

}  // namespace qs::internal
