// A root that must not create its database.
#include <filesystem>

#include "tests/api/common.h"

namespace qs::test {
namespace {

namespace fs = std::filesystem;

TEST(CreateIfMissing, OffRefusesAMissingOrEmptyDirectoryAndLeavesItSo) {
  const TempDir temp;
  const StoreOptions existing = {.dir = temp / "root", .create_if_missing = false};
  EXPECT_THAT(Store::Open(existing), StatusIs(kNotFound, HasSubstr(existing.dir)));
  EXPECT_FALSE(fs::exists(existing.dir));

  fs::create_directory(existing.dir);
  EXPECT_THAT(Store::Open(existing), StatusIs(kNotFound));
  EXPECT_TRUE(fs::is_empty(existing.dir));

  Put(*Must(Store::Open({.dir = existing.dir})), "k", "v");
  EXPECT_EQ(Must(Store::Open(existing))->index(), 1);
}

}  // namespace
}  // namespace qs::test
