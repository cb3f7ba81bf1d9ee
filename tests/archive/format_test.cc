// What format 2 adds to an archive.
#include "tests/archive/archive_fixture.h"

namespace qs::test {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;

class ArchiveFormat : public Archive {
 protected:
  std::vector<int> Formats(std::string_view kind) const {
    std::vector<int> formats;
    for (const std::string& path : Objects(kind)) {
      formats.push_back(ReadFile(path).at(sizeof(uint64_t)));
    }
    return formats;
  }

  void Write(Store& root, const Batch& batch) const {
    const Index index = Must(root.Write(batch));
    ASSERT_TRUE(Eventually([&] { return Must(root.Stats()).archive_index == index; }));
  }
};

TEST_F(ArchiveFormat, IsNewOnlyForTheObjectsThatNeedIt) {
  const auto root = OpenRoot("root");
  ASSERT_TRUE(Eventually([&] { return Must(root->Stats()).archive_snapshots > 0; }));
  Write(*root, Batch().Put("plain", "v"));
  EXPECT_THAT(Formats(""), Each(1));
  Write(*root, Batch().Put("in the snapshot", "v", absl::Hours(1)));
  EXPECT_THAT(Formats("log"), ElementsAre(1, 2));
  PublishSnapshot(*root);
  EXPECT_THAT(Formats("keys"), Contains(2));
  Write(*root, Batch().Put("in the log", "v", absl::Hours(2)).SetMessage("why"));

  Must(RestoreTo("restored"));
  const auto restored = Must(Store::Open({.dir = dir_ / "restored"}));
  EXPECT_EQ(Must(restored->GetDigest()), Must(root->GetDigest()));
  for (const char* key : {"in the snapshot", "in the log"}) {
    EXPECT_EQ(Must(restored->GetExpiry(key)), Must(root->GetExpiry(key)));
    EXPECT_NE(Must(restored->GetExpiry(key)), absl::InfiniteFuture());
  }
  EXPECT_EQ(Must(restored->ListWrites({.limit = 1})).writes.at(0).message, "why");
}

}  // namespace
}  // namespace qs::test
