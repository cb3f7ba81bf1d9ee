#include "lib/rpc/attach/owner_thread.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <future>
#include <new>
#include <set>
#include <utility>

#include "lib/util/status.h"
#include "lib/util/thread.h"

namespace qs::internal::attach {
namespace {

// The calling thread's claim on the databases. It takes the place of the C library's list of robust
// mutexes, of which this thread locks none.
class Ownership {
 public:
  Ownership() { syscall(SYS_get_robust_list, 0, &library_list_, &list_bytes_); }
  Ownership(const Ownership&) = delete;
  ~Ownership() {
    syscall(SYS_set_robust_list, library_list_, list_bytes_);
    for (SharedMemory* memory : claimed_) memory->header().owner = 0;
  }

  absl::Status Claim(const AttachedDatabases& databases) {
    if (syscall(SYS_set_robust_list, &list_, sizeof(list_)) != 0) {
      return absl::FailedPreconditionError("attached readers need robust futexes: " + LastError());
    }
    for (const auto& [name, database] : databases) {
      SharedMemory& memory = database->memory();
      if (claimed_.contains(&memory)) continue;  // One node may have several names.
      std::atomic<uint32_t>& owner = memory.header().owner;
      if (uint32_t none = 0; !owner.compare_exchange_strong(none, gettid())) {
        return absl::FailedPreconditionError(
            fmt::format("the node of {} has an AttachServer already", Quote(name)));
      }
      claimed_.insert(&memory);
      // The list's links are addresses of this process, so they lie where readers cannot see them.
      auto* const link = new (memory.private_bytes()) robust_list{list_.list.next};
      list_.futex_offset = reinterpret_cast<char*>(&owner) - reinterpret_cast<char*>(link);
      list_.list.next = link;
    }
    return absl::OkStatus();
  }

 private:
  robust_list_head list_ = {{&list_.list}, 0, nullptr};
  robust_list_head* library_list_ = nullptr;
  size_t list_bytes_ = sizeof(robust_list_head);
  std::set<SharedMemory*> claimed_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<OwnerThread>> OwnerThread::Start(const AttachedDatabases& databases,
                                                                std::function<void()> tick) {
  std::unique_ptr<OwnerThread> owner(new OwnerThread);
  const auto claimed = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> outcome = claimed->get_future();
  const auto run = [&databases, claimed, tick = std::move(tick), stopped = owner->stopped_] {
    Ownership ownership;
    const absl::Status status = ownership.Claim(databases);
    claimed->set_value(status);
    while (status.ok() && !stopped.is_open()) {
      tick();
      stopped.Wait(Deadline::After(absl::Milliseconds(100)));
    }
  };
  QS_ASSIGN_OR_RETURN(owner->thread_, StartThread("qs-attach", run));
  QS_RETURN_IF_ERROR(outcome.get());
  return owner;
}

OwnerThread::~OwnerThread() {
  stopped_.Open();
  if (thread_.joinable()) thread_.join();
}

}  // namespace qs::internal::attach
