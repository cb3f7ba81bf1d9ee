// The archive in a process that runs out of threads or descriptors for a while.
#include <pthread.h>
#include <sys/resource.h>

#include "lib/db/node_access.h"
#include "lib/ext/archive/archive_link.h"
#include "lib/ext/archive/archiver.h"
#include "qs/v1/replication.pb.h"
#include "tests/archive/archive_fixture.h"

namespace qs::test {
namespace {

using enum absl::StatusCode;
using ::testing::HasSubstr;

// While it lives, a new thread asks for a stack that no machine has.
class NoThreads {
 public:
  NoThreads() {
    pthread_getattr_default_np(&before_);
    pthread_attr_t huge;
    pthread_attr_init(&huge);
    pthread_attr_setstacksize(&huge, size_t{1} << 60);
    pthread_setattr_default_np(&huge);
    pthread_attr_destroy(&huge);
  }
  ~NoThreads() {
    pthread_setattr_default_np(&before_);
    pthread_attr_destroy(&before_);
  }

 private:
  pthread_attr_t before_{};
};

class NoDescriptors {
 public:
  NoDescriptors() {
    getrlimit(RLIMIT_NOFILE, &before_);
    const rlimit none{0, before_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &none);
  }
  ~NoDescriptors() { setrlimit(RLIMIT_NOFILE, &before_); }

 private:
  rlimit before_{};
};

using ArchiveShortage = Archive;

TEST_F(ArchiveShortage, APublisherStartsOnceThereAreThreads) {
  const auto root = Must(Store::Open({.dir = dir_ / "root"}));
  Put(*root, "key", "value");
  const auto archiver =
      internal::NewArchiver(*internal::NodeAccess::CoreOf(*root), bucket_, Publishing());
  const auto report = [&] {
    NodeStats stats;
    archiver->Report(stats);
    return stats;
  };
  {
    const NoThreads shortage;
    archiver->Start();
    EXPECT_EQ(report().archive_failing, 1);
  }
  EXPECT_TRUE(
      Eventually([&] { return report().archive_index == 1 && report().archive_failing == 0; }));
  archiver->Stop();
}

TEST_F(ArchiveShortage, AStreamWithoutAThreadIsUnavailable) {
  const auto link = Must(internal::DialArchive({.url = url_, .database = "default"}));
  const NoThreads shortage;
  v1::Frame frame;
  EXPECT_THAT(link->Follow({})->Read(frame, internal::Deadline::Never()),
              StatusIs(kUnavailable, HasSubstr("cannot start a thread")));
}

TEST_F(ArchiveShortage, AWantOfDescriptorsIsNeitherDamageNorLasting) {
  const auto root = OpenRoot("root");
  const Digest digest = Publish(*root);
  const auto cache = Must(ArchiveCache::Open({.dir = dir_ / "cache", .url = url_}));
  const std::string path = Objects("snapshot").at(0);
  Must(ReadThrough(*cache, path));
  const uint64_t held = cache->Stats().disk_bytes;
  {
    const NoDescriptors shortage;
    EXPECT_THAT(bucket_->Get("CURRENT", {}, {internal::CancellationToken(), 1}),
                StatusIs(kUnavailable));
    EXPECT_THAT(ReadThrough(*cache, path), StatusIs(kUnavailable));
    EXPECT_TRUE(Eventually([&] { return Must(root->Stats()).archive_failing == 1; }));
  }
  EXPECT_EQ(cache->Stats().disk_bytes, held);
  EXPECT_TRUE(Must(ReadThrough(*cache, path)).hit);
  EXPECT_TRUE(Eventually([&] { return Must(root->Stats()).archive_failing == 0; }));
  EXPECT_EQ(Must(root->Stats()).archive_snapshots, 1);
  EXPECT_EQ(Restored(), digest);
}

}  // namespace
}  // namespace qs::test
