// A directory as a bucket, with the steps that the archive's tests share.
#pragma once

#include <algorithm>
#include <filesystem>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "lib/ext/archive/format.h"
#include "lib/ext/archive/retention.h"
#include "qs/archive_cache.h"
#include "tests/support/data.h"
#include "tests/support/deployment.h"

namespace qs::test {

class Archive : public ::testing::Test {
 protected:
  ArchiveOptions Publishing() const { return {.url = url_, .interval = absl::Milliseconds(10)}; }

  std::unique_ptr<Store> OpenRoot(const std::string& name) const {
    return Must(Store::Open({.dir = dir_ / name, .archive = Publishing()}));
  }
  std::unique_ptr<Replica> Follow(const std::string& name) const {
    return Must(Replica::Open({.dir = dir_ / name, .upstreams = {url_}}));
  }
  absl::StatusOr<uint64_t> RestoreTo(const std::string& name, std::optional<Index> index = {}) {
    return RestoreFromArchive({.url = url_, .dir = dir_ / name, .index = index});
  }
  Digest Restored(std::optional<Index> index = {}) {
    const std::string name = Key("restored", ++restores_);
    Must(RestoreTo(name, index));
    return Must(Must(Store::Open({.dir = dir_ / name}))->GetDigest());
  }

  // Writes one entry and waits until it is published, so that it has a segment of its own.
  Digest Publish(Store& root, const std::string& value = "value") const {
    const Index index = Put(root, Key("key", static_cast<int>(root.index() % 7)), value);
    EXPECT_TRUE(Eventually([&] { return Must(root.Stats()).archive_index == index; }));
    return Must(root.GetDigest());
  }
  // A large write makes a snapshot due.
  Digest PublishSnapshot(Store& root) const {
    const Digest digest = Publish(root, RandomBytes(size_t{5} << 20, root.index()));
    EXPECT_TRUE(Eventually([&] { return Current().snapshot.index == digest.index; }));
    return digest;
  }

  internal::Manifest Current() const {
    return Must(internal::Manifest::Unseal(ReadFile(folder_ + "CURRENT")));
  }
  std::vector<std::string> Objects(std::string_view kind = "") const {
    std::vector<std::string> paths;
    for (const auto& file : std::filesystem::directory_iterator(folder_)) {
      const std::string name = file.path().filename();
      if (internal::ObjectId::Parse(name) && name.starts_with(kind)) paths.push_back(file.path());
    }
    std::ranges::sort(paths);
    return paths;
  }
  static void MakeOld(const std::vector<std::string>& paths) {
    for (const std::string& path : paths) {
      std::filesystem::last_write_time(
          path, std::filesystem::last_write_time(path) - std::chrono::hours(2));
    }
  }
  uint64_t Expire() const {
    return Must(internal::ExpireObjects(*bucket_, absl::Hours(1), {internal::CancellationToken()}));
  }

  static absl::StatusOr<ArchiveCache::Bytes> ReadThrough(ArchiveCache& cache,
                                                         const std::string& path) {
    const auto read = std::make_shared<std::promise<absl::StatusOr<ArchiveCache::Bytes>>>();
    cache.Get({"default", std::filesystem::path(path).filename()},
              [read](auto bytes) { read->set_value(std::move(bytes)); });
    return read->get_future().get();
  }

  TempDir dir_;
  const std::string url_ = "file://" + (dir_ / "archive");
  const std::string folder_ = dir_ / "archive/default/";
  const std::shared_ptr<internal::Bucket> bucket_ = Must(internal::Bucket::Open(url_, "default"));
  int restores_ = 0;
};

}  // namespace qs::test
