// The real file system, made to fill up, to fail, and to forget what was not synced.
//
// A power cut keeps what POSIX says that a sync has made durable, and may lose anything else. That
// is harsher than ext4 and XFS, whose journals keep changes to names in order.
// - Syncing a file keeps its bytes and its length, but not its name. Syncing a directory keeps the
//   names in it, but not what they lead to.
// - Each name that was created, linked, replaced or deleted since its directory was synced is
//   either as it was then or as it is now, whatever became of the others. A rename within a
//   directory is kept or undone as a whole.
// - A file that has grown since its sync has any length from the synced one to the present one. Any
//   of the 4 KiB pages or 512-byte sectors of the new part may hold zeros.
// - Each page or sector that was overwritten in place holds its synced bytes, or later ones.
// A sector is never torn, and the truncation of a file is never undone.
//
// The program's fsync and fdatasync are replaced, so the model also covers code that does not use
// env(), such as Promote. Whoever else changes the directory must call ForgetUnsynced.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "tests/campaign/dice.h"

namespace rocksdb {
class Env;
}

namespace qs::campaign {

class DurableState;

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
  // Once the marker has next been replaced, the sync that would make that durable fails with EIO.
  void FailMarkerSync();
  // The next sync of the directory that holds the marker fails with EIO.
  void FailDirectorySync();
  // As after a failed sync on Linux, the rest of the file is only in the page cache. Later syncs
  // succeed without writing it, and it is gone once the cache is dropped.
  void Strand(const std::string& path, uint64_t synced_bytes);

  // Calls `hook`, which may be null, before every sync and every change through env(), while no
  // other can happen.
  void BeforeEachChange(std::function<void()> hook);

  // The directory as a crash would leave it at one instant. The node goes on undisturbed, so it
  // never sees errors that a dead process would not.
  struct Image {
    std::string path;
    std::shared_ptr<DurableState> durable;  // Null if all of it is.
  };
  // Copies the directory to `path`. With `power_cut`, the copy loses some of what was not synced;
  // without, a power cut after Restore still can. Finished tables are hard links to the originals,
  // so damage to one reaches both.
  Image Capture(const std::string& path, bool power_cut, Dice& dice);
  // Moves an image into the directory's place. The node must be closed.
  void Restore(Image image);
  // The directory is changed by other means. All that it holds at its next use counts as synced.
  void ForgetUnsynced();

  // For the program's fsync: its result, or nothing if the file is on no Disk.
  static std::optional<int> Sync(int descriptor);
  // For the program's posix_fadvise.
  static void DropCache(int descriptor);

 private:
  class FileSystem;
  struct Mounts;

  const std::string dir_;
  const std::shared_ptr<FileSystem> files_;
  const std::unique_ptr<rocksdb::Env> env_;
};

}  // namespace qs::campaign
