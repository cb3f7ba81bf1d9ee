// A file system that a test can interrupt, and whose power it can cut.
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

 private:
  std::unique_ptr<rocksdb::Env> env_;
};

}  // namespace qs::test
