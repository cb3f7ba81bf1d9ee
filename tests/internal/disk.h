// A file system that a test can interrupt, make fail once, and cut the power of.
#pragma once

#include <atomic>
#include <memory>

#include "tests/internal/hook.h"

namespace rocksdb {
class Env;
}

namespace qs::test {

// Real files, but never really synced, which would only slow the tests.
class Disk {
 public:
  Disk();
  ~Disk();

  rocksdb::Env* env() const { return env_.get(); }

  // Before the write-ahead log is synced: a commit is under way and nobody can see it yet.
  Hook sync;
  // Before a block of a table is read.
  Hook table_read;
  // While false, syncs of the write-ahead log fail, and closing it loses what was not synced.
  std::atomic<bool> powered = true;
  std::atomic<bool> fail_next_directory_sync = false;
  std::atomic<bool> fail_next_random_access_open = false;
  // Asking for a table's size fails once, after this many successes. Negative for never.
  std::atomic<int> table_sizes_left = -1;

 private:
  std::unique_ptr<rocksdb::Env> env_;
};

}  // namespace qs::test
