// Tasks that other threads hand to an event loop.
#pragma once

#include <sys/eventfd.h>
#include <unistd.h>

#include <functional>
#include <mutex>
#include <utility>
#include <vector>

namespace qs::program {

// Thread-safe.
class Mailbox {
 public:
  using Task = std::function<void()>;

  Mailbox() = default;
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox() { close(descriptor_); }

  // Readable while there are tasks. Negative if the process had none to spare.
  int descriptor() const { return descriptor_; }

  void Post(Task task) {
    std::unique_lock lock(mu_);
    if (closed_) return;
    tasks_.push_back(std::move(task));
    if (tasks_.size() > 1) return;
    lock.unlock();
    eventfd_write(descriptor_, 1);
  }

  std::vector<Task> Take() {
    eventfd_t ignored = 0;
    eventfd_read(descriptor_, &ignored);
    const std::lock_guard lock(mu_);
    return std::exchange(tasks_, {});
  }

  // Drops the tasks, and all later ones.
  void Close() {
    std::vector<Task> dropped;  // Destroyed outside the lock.
    const std::lock_guard lock(mu_);
    closed_ = true;
    dropped.swap(tasks_);
  }

 private:
  const int descriptor_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  std::mutex mu_;
  std::vector<Task> tasks_;
  bool closed_ = false;
};

}  // namespace qs::program
