// Roots on etcd whose files are damaged, or whose disk fails for a while.
#include <filesystem>
#include <fstream>
#include <future>

#include "lib/api/open.h"
#include "tests/etcd/servers.h"
#include "tests/internal/disk.h"
#include "tests/support/data.h"

namespace qs::test {
namespace {

namespace fs = std::filesystem;
using enum absl::StatusCode;

constexpr int kBatches = 10;
constexpr int kKeysPerBatch = 100;

// Flips a bit a third of the way into the largest file that has `extension` and holds `text`.
void Flip(const std::string& dir, const std::string& extension, const std::string& text) {
  std::string path, bytes;
  for (const auto& file : fs::recursive_directory_iterator(dir)) {
    if (!file.path().native().ends_with(extension) || file.file_size() <= bytes.size()) continue;
    std::string contents = ReadFile(file.path());
    if (contents.find(text) == std::string::npos) continue;
    path = file.path();
    bytes = std::move(contents);
  }
  ASSERT_NE(path, "");
  bytes[bytes.size() / 3] ^= 1;
  std::fstream(path, std::ios::in | std::ios::out | std::ios::binary) << bytes;
}

struct Harm {
  const char* name;
  // The files as a kill would have left them, and not as a stop does.
  bool killed;
  void (*strike)(const std::string& dir);
};

constexpr Harm kHarms[] = {
    {"Marker", false, [](const std::string& dir) { Flip(dir, "/QS", "etcd"); }},
    {"LostMarker", false, [](const std::string& dir) { fs::remove(dir + "/QS"); }},
    {"WriteAheadLog", true, [](const std::string& dir) { Flip(dir, ".log", "key"); }},
    {"DataTable", false, [](const std::string& dir) { Flip(dir, ".sst", "namedefault"); }},
};

class DamagedRoot : public EtcdTest, public ::testing::WithParamInterface<Harm> {
 protected:
  void Fill(RootHost& root) {
    for (int i = 0; i < kBatches; ++i) {
      Batch batch;
      for (int key = i * kKeysPerBatch; key < (i + 1) * kKeysPerBatch; ++key) {
        batch.Put(Key("key", key), RandomBytes(200, key));
      }
      Must(root->Write(batch));
    }
    contents_ = Must(ScanAll(*root));
  }

  void StopAndStrike(RootHost& root) {
    std::string& dir = root.options.dir;
    if (GetParam().killed) {
      const std::string copy = NewPath();
      fs::copy(dir, copy, fs::copy_options::recursive);
      dir = copy;
    } else {
      Must(root->Compact());
    }
    root.Stop();
    GetParam().strike(dir);
  }

  // A table's damage is found only by reading it.
  void ExpectRightOrAnError(RootHost& root) const {
    if (const absl::StatusOr<Contents> read = ScanAll(*root); read.ok()) {
      EXPECT_TRUE(*read == contents_);
    }
  }

  void ExpectHealed(RootHost& root) const {
    ASSERT_TRUE(Eventually([&] {
      ExpectRightOrAnError(root);
      return root.stats().repairs > 0 && !root.stats().upstream.empty();
    })) << root.stats().upstream_error;
    EXPECT_FALSE(root->position().damaged);
    EXPECT_TRUE(Must(ScanAll(*root)) == contents_);
    EXPECT_EQ(Put(*root, "healed", "v"), kBatches + 1);
    root.Restart();
    EXPECT_EQ(Put(*root, "restarted", "v"), kBatches + 2);
    EXPECT_EQ(root.stats().repairs, 0);
  }

  bool IsDamaged(RootHost& root) const {
    return Eventually([&] {
      ExpectRightOrAnError(root);
      return root->position().damaged;
    });
  }

 private:
  Contents contents_;
};

TEST_P(DamagedRoot, WaitsForAnotherAndCopiesFromIt) {
  const EtcdCluster etcd(1);
  EtcdOptions options = etcd.options();
  options.timeout = kPatience;
  options.max_log_bytes = 1 << 20;
  RootHost& root = AddRoot(options);
  RootHost& other = AddRoot(options);
  Fill(root);
  Must(other->WaitFor(kBatches, kPatience));
  ASSERT_TRUE(Eventually([&] { return etcd.State().trimmed.index > 0; }));
  const auto lineage = etcd.State().lineage;
  other.Stop();
  StopAndStrike(root);

  root.options.etcd.timeout = absl::Milliseconds(100);
  root.Start();
  ASSERT_TRUE(IsDamaged(root));
  ASSERT_TRUE(Reports(root, "no other root serves a copy"));
  EXPECT_THAT(root->Write(Batch().Put("k", "v")), StatusIs(kUnavailable));
  EXPECT_EQ(etcd.State().roots.size(), 1) << "a damaged copy must not count";

  root.options.etcd = other.options.etcd;
  root.Restart();
  other.Start();
  ExpectHealed(root);
  Must(other->WaitFor(root->index(), kPatience));
  EXPECT_EQ(Must(root->GetDigest()), Must(other->GetDigest()));
  EXPECT_TRUE(etcd.State().lineage == lineage);
}

TEST_P(DamagedRoot, StartsNoLogAndAloneRebuildsFromEtcd) {
  const EtcdCluster etcd(1);
  const EtcdCluster wrong(1);
  RootHost& root = AddRoot(etcd.options());
  Fill(root);
  const Digest digest = Must(root->GetDigest());
  StopAndStrike(root);

  root.options.etcd.endpoints = wrong.options().endpoints;
  root.Start();
  ASSERT_TRUE(IsDamaged(root));
  ASSERT_TRUE(Reports(root, "cannot start one"));
  EXPECT_FALSE(wrong.State().lineage.has_value());

  // Nor does it take another database for the one that it has lost.
  Put(*AddRoot(wrong.options()), "k", "of another database");
  ASSERT_TRUE(Reports(root, "another database"));

  root.options.etcd.endpoints = etcd.options().endpoints;
  root.options.etcd.timeout = kPatience;
  root.Restart();
  ASSERT_TRUE(Eventually([&] {
    ExpectRightOrAnError(root);
    return root.stats().repairs > 0;
  })) << root.stats().upstream_error;
  EXPECT_EQ(Must(root->GetDigest()), digest);
  ExpectHealed(root);
}

INSTANTIATE_TEST_SUITE_P(In, DamagedRoot, ::testing::ValuesIn(kHarms),
                         [](const auto& test) { return test.param.name; });

using FailingDisk = EtcdTest;

TEST_F(FailingDisk, DelaysAWriteThatThenCommitsOnce) {
  const EtcdCluster etcd(1);
  EtcdOptions options = etcd.options();
  options.timeout = kPatience;
  Disk disk;
  const auto root =
      Must(internal::OpenStore({.dir = NewPath(), .etcd = options}, {.env = disk.env()}));
  Put(*root, "k", "before");
  RootHost& other = AddRoot(options);

  disk.powered = false;
  auto write = std::async(std::launch::async, [&] {
    return root->Write(Batch().RequireIndex("k", 1).Put("k", "during"));
  });
  EXPECT_TRUE(Eventually([&] { return !Must(root->Stats()).storage_error.empty(); }));
  EXPECT_EQ(Put(*other, "other", "v"), 3);
  disk.powered = true;
  EXPECT_THAT(write.get(), IsOkAndHolds(2));
  EXPECT_EQ(Put(*root, "k", "after"), 4);
  Must(other->WaitFor(4, kPatience));
  EXPECT_EQ(Must(root->GetDigest()), Must(other->GetDigest()));
}

}  // namespace
}  // namespace qs::test
