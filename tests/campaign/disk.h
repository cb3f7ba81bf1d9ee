// The real file system, made to fill up, to fail, and to forget what was not synced.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "tests/campaign/dice.h"

namespace rocksdb {
class Env;
}

namespace qs::campaign {

// One node's disk. Thread-safe, and must outlive the node.
class Disk {
 public:
  explicit Disk(std::string dir);
  ~Disk();

  rocksdb::Env* env() const { return env_.get(); }

  // Appends fail once `room_bytes` more are written. If `strict`, so do syncs and new files, as on
  // file systems that allocate late.
  void Fill(uint64_t room_bytes, bool strict);
  // The directory may take this much, so that removing files makes room.
  void Limit(uint64_t capacity_bytes);
  // With EMFILE, opening a file fails; with EIO, reading, appending and syncing do. Of those calls,
  // one in `one_in` fails.
  void Fail(int error, uint64_t one_in = 1);
  // Reading the file at this path within the directory fails with EIO, as with a bad sector.
  void Spoil(const std::string& name);
  // After `skipped` opens of a write-ahead log for reading, the next one fails with EMFILE.
  void FailLogOpen(int skipped);
  // After `skipped` reads of tables, the next one fails with EIO.
  void FailTableRead(int skipped);
  // Ends all of the above.
  void Free();
  uint64_t refusals() const;

  // Calls `hook`, which may be null, before every change to a file, while no other can happen.
  void BeforeEachChange(std::function<void()> hook);

  // The directory as a crash would leave it at one instant. The node goes on undisturbed, so it
  // never sees errors that a dead process would not.
  struct Image {
    std::string path;
    std::map<std::string, uint64_t> synced_bytes;
  };
  // Copies the directory to `path`. With `power_cut`, files lose some or all of their unsynced end.
  Image Capture(const std::string& path, bool power_cut, Dice& dice);
  // Moves an image into the directory's place. The node must be closed.
  void Restore(Image image);
  // The directory was replaced by other means, so all of it counts as synced.
  void ForgetUnsynced();

 private:
  class FileSystem;

  const std::string dir_;
  const std::shared_ptr<FileSystem> files_;
  const std::unique_ptr<rocksdb::Env> env_;
};

}  // namespace qs::campaign
