// How code that is about to wait for long tells the thread pool that it runs on.
#pragma once

#include <utility>

namespace qs::internal {

// While one exists, its thread waits for something other than the disk, such as memory or a peer.
// A pool that bounds its work on the disk can then start another task. On other threads it does
// nothing.
class ScopedBlockingCall {
 public:
  class Observer {
   public:
    virtual void OnBlocked() = 0;
    virtual void OnUnblocked() = 0;

   protected:
    ~Observer() = default;
  };

  // `observer` hears of this thread's waits from now on.
  static void Observe(Observer* observer) { current_ = observer; }

  ScopedBlockingCall() : observer_(std::exchange(current_, nullptr)) {
    if (observer_ != nullptr) observer_->OnBlocked();
  }
  ScopedBlockingCall(const ScopedBlockingCall&) = delete;
  ScopedBlockingCall& operator=(const ScopedBlockingCall&) = delete;
  ~ScopedBlockingCall() {
    if (observer_ != nullptr) observer_->OnUnblocked();
    current_ = observer_;
  }

 private:
  static constinit inline thread_local Observer* current_ = nullptr;
  Observer* const observer_;
};

}  // namespace qs::internal
